# GPU workers under the Dask Kubernetes operator. Push the `cuda` image to your registry and name it below, make
# a ReadWriteMany claim called coltile-data, and then: kubectl apply -f deploy/kubernetes.yaml
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: coltile
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: &image registry.example.com/coltile:cuda
          args: [dask, scheduler]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
          resources:
            requests: { cpu: "1", memory: 2Gi }
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: coltile
        dask.org/component: scheduler
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 2
    spec:
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 1000
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: *image
          # The operator sets DASK_WORKER_NAME and DASK_SCHEDULER_ADDRESS.
          # With --rmm-pool-size, add --set-rmm-allocator-for-libs cupy: the pool does not serve CuPy unless asked.
          args: [dask, cuda, worker, --name, $(DASK_WORKER_NAME), --memory-limit, 15GiB]
          resources:
            requests: { cpu: "2", memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: "1" }
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: coltile-data }
---
# Whoever reaches the scheduler or a worker can run any code, so only these pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coltile
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: coltile }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { dask.org/cluster-name: coltile }
        - podSelector:
            matchLabels: { coltile-client: "true" }
        # The operator retires workers through the scheduler. Name the namespace that it is installed in.
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }

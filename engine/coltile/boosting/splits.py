"""Find each node's best split in its histogram, by LightGBM's rules.

A cell has no count of rows. As in LightGBM, it is estimated from the cell's share of the node's hessian.
"""

from typing import Any

import numpy as np

from coltile.devices import jit
from coltile.devices.jit import Input, Output

TINY = float(np.float32(1e-15))
"""Added to each sum of hessians."""
_BELOW_ROUNDING = 1 - 2.0**-40
_NOISE = 2.0**-46
"""A gain of less than this share of the parent's score is an error of rounding."""


def _record(whole: str, real: str = "") -> np.dtype[Any]:
    return np.dtype(
        [(name, kind) for names, kind in ((whole, np.int64), (real, np.float64)) for name in names.split()]
    )


RULES = _record(
    "min_data_in_leaf max_cat_to_onehot max_cat_threshold min_data_per_group",
    "min_sum_hessian_in_leaf min_gain_to_split lambda_l1 lambda_l2 max_delta_step cat_smooth cat_l2",
)
"""The parameters of these names."""
FEATURE = _record("first_cell num_codes nominal has_missing direction")
NODE = _record("slot source subtracts gradient hessian rows", "least most gradient_unit hessian_unit")
"""Its histogram is number `source` of the wave's, or if it `subtracts`, its slot's less that one."""
BEST = _record(
    "feature last_left missing_left left_gradient left_hessian categories", "gain left_output right_output"
)
"""`categories` is how many go left."""


@jit.inlined
def _rows_in(hessian: int, rows_per_unit: float) -> Any:
    return np.int64(hessian * rows_per_unit + 0.5)


@jit.inlined
def _shrunk(gradient: float, l1: float) -> float:
    return gradient - l1 if gradient > l1 else gradient + l1 if gradient < -l1 else 0.0


@jit.inlined
def leaf_output(gradient: float, hessian: float, l1: float, longest: float, least: float, most: float) -> Any:
    """`hessian` includes L2, and `longest` is `max_delta_step`. Python can call this too."""
    output = -_shrunk(gradient, l1) / hessian
    if longest > 0:
        output = longest if output > longest else -longest if output < -longest else output
    return least if output < least else most if output > most else output


@jit.inlined
def _score(gradient: float, hessian: float, l1: float, output: float) -> Any:
    """By how much an output lowers twice the loss."""
    return -(2 * _shrunk(gradient, l1) + hessian * output) * output


@jit.subroutine
def _try(rules: Any, node: Any, l2: float, direction: int, gradient: int, hessian: int, found: Any) -> bool:
    """Record the split whose left child has these sums, if it beats what was found."""
    l1, longest = rules["lambda_l1"], rules["max_delta_step"]
    left, right = gradient * node["gradient_unit"], (node["gradient"] - gradient) * node["gradient_unit"]
    left_weight = hessian * node["hessian_unit"] + TINY + l2
    right_weight = (node["hessian"] - hessian) * node["hessian_unit"] + TINY + l2
    left_output = leaf_output(left, left_weight, l1, longest, node["least"], node["most"])
    right_output = leaf_output(right, right_weight, l1, longest, node["least"], node["most"])
    gain = _score(left, left_weight, l1, left_output) + _score(right, right_weight, l1, right_output)
    if not gain > found["gain"] or direction * (right_output - left_output) < 0:
        return False
    found["gain"], found["left_output"], found["right_output"] = gain, left_output, right_output
    found["left_gradient"], found["left_hessian"] = gradient, hessian
    return True


@jit.subroutine
def _scan_codes(rules: Any, node: Any, feature: Any, cells: Any, step: int, found: Any, rival: float) -> None:
    """Move one code after another to a child, upwards to the left or downwards to the right. Missing stays.

    Once the feature is known to have a split, those that cannot beat `rival` are passed over.
    """
    first_code, pairs = 1 if step > 0 else feature["num_codes"] - 1, jit.pointer(cells.ctypes.data, np.int64)
    total_gradient, total_hessian, rows = node["gradient"], node["hessian"], node["rows"]
    gradient_unit, hessian_unit, l2 = node["gradient_unit"], node["hessian_unit"], rules["lambda_l2"]
    least_rows, least_hessian = rules["min_data_in_leaf"], rules["min_sum_hessian_in_leaf"]
    rows_per_unit, bar = rows / total_hessian, found["gain"] * _BELOW_ROUNDING
    gradient = hessian = count = 0
    for move in range(feature["num_codes"] - (1 if step > 0 else 2)):
        code = first_code + step * move
        gradient, hessian = gradient + pairs[2 * code], hessian + pairs[2 * code + 1]
        count += _rows_in(pairs[2 * code + 1], rows_per_unit)
        own, other = hessian * hessian_unit, (total_hessian - hessian) * hessian_unit
        pull, other_pull = gradient * gradient_unit, (total_gradient - gradient) * gradient_unit
        weight, other_weight = own + (TINY + l2), other + (TINY + l2)
        # The gain without L1 and without bounds is the most that a split can have, and needs no division.
        if pull * pull * other_weight + other_pull * other_pull * weight <= bar * weight * other_weight:
            continue
        has_rows = least_rows <= count <= rows - least_rows
        if has_rows and own >= least_hessian and other >= least_hessian and own > 0 and other > 0:
            left = (gradient, hessian) if step > 0 else (total_gradient - gradient, total_hessian - hessian)
            if _try(rules, node, l2, feature["direction"], left[0], left[1], found):
                found["last_left"], found["missing_left"] = code - (step < 0), step < 0
                bar = (found["gain"] if found["gain"] > rival else rival) * _BELOW_ROUNDING


@jit.subroutine
def _scan_singles(rules: Any, node: Any, cells: Any, found: Any, members: Any) -> None:
    """Each category against the rest."""
    least_hessian = rules["min_sum_hessian_in_leaf"] / node["hessian_unit"]
    for code in range(1, len(cells)):
        hessian, other = cells[code, 1], node["hessian"] - cells[code, 1]
        count = _rows_in(hessian, node["rows"] / node["hessian"])
        has_rows = rules["min_data_in_leaf"] <= count <= node["rows"] - rules["min_data_in_leaf"]
        if has_rows and hessian >= least_hessian and other >= least_hessian and hessian > 0 and other > 0:  # noqa: SIM102
            if _try(rules, node, rules["lambda_l2"], 0, cells[code, 0], hessian, found):
                found["categories"], members[0] = 1, code


@jit.subroutine
def _scan_sets(rules: Any, node: Any, cells: Any, step: int, found: Any, scratch: Any, ratios: Any) -> None:
    """Sets of the categories with the lowest ratio of gradient to hessian, or with `step` -1 the highest."""
    rows_per_unit, members, ranked = node["rows"] / node["hessian"], scratch[0], scratch[1]
    common = kept = 0
    code = 0 if step > 0 else len(cells)
    for _ in range(len(cells) - 1):
        code += step
        if _rows_in(cells[code, 1], rows_per_unit) < rules["cat_smooth"] or not cells[code, 1]:
            continue
        common += 1
        ratio = (
            cells[code, 0] * node["gradient_unit"] / (cells[code, 1] * node["hessian_unit"] + rules["cat_smooth"])
        )
        place = kept
        while place and step * ratio < ratios[place - 1]:
            ratios[place], ranked[place] = ratios[place - 1], ranked[place - 1]
            place -= 1
        ratios[place], ranked[place] = step * ratio, code
        kept = jit.least(kept + 1, len(ranked) - 1)
    least_hessian = rules["min_sum_hessian_in_leaf"] / node["hessian_unit"]
    gradient = hessian = count = tried_count = 0
    for place in range(jit.least(kept, (common + 1) // 2)):
        gradient, hessian = gradient + cells[ranked[place], 0], hessian + cells[ranked[place], 1]
        count += _rows_in(cells[ranked[place], 1], rows_per_unit)
        if count < rules["min_data_in_leaf"] or hessian < least_hessian or hessian <= 0:
            continue
        other_rows, other = node["rows"] - count, node["hessian"] - hessian
        if other_rows < rules["min_data_in_leaf"] or other_rows < rules["min_data_per_group"]:
            break
        if other < least_hessian or other <= 0:
            break
        if count - tried_count >= rules["min_data_per_group"]:
            tried_count = count
            if _try(rules, node, rules["lambda_l2"] + rules["cat_l2"], 0, gradient, hessian, found):
                found["categories"] = place + 1
                for member in range(place + 1):
                    members[member] = ranked[member]


@jit.loop
def search(
    all_rules: Input,
    features: Input,
    first_feature: int,
    stop_feature: int,
    nodes: Input,
    sums: Input,
    pool: Output,
    candidates: Output,
    allowed: Input,
    best: Output,
    categories: Output,
    ratios: Output,
) -> None:
    """Complete each node's histogram in the pool, and find its best split among a run of features.

    `best` is zeroed, with a spare record at its end, and `categories` has two spare rows. A candidate that has no
    split is struck out. One that is not `allowed` is not taken.
    """
    rules, found = all_rules[0], best[len(nodes)]
    scratch = categories[len(nodes) :]
    for place in range(len(nodes)):
        node = nodes[place]
        if node["rows"] < 2 * rules["min_data_in_leaf"] or node["hessian"] <= 0:
            continue
        gradient = node["gradient"] * node["gradient_unit"]
        hessian = node["hessian"] * node["hessian_unit"] + TINY + rules["lambda_l2"]
        output = leaf_output(gradient, hessian, rules["lambda_l1"], rules["max_delta_step"], -np.inf, np.inf)
        unsplit = _score(gradient, hessian, rules["lambda_l1"], output) + rules["min_gain_to_split"]
        for number in range(first_feature, stop_feature):
            if not candidates[place, number]:
                continue
            feature = features[number]
            first, stop = feature["first_cell"], feature["first_cell"] + feature["num_codes"]
            cells = pool[node["slot"], first:stop]
            own = jit.pointer(cells.ctypes.data, np.int64)
            summed = jit.pointer(sums[node["source"], first:].ctypes.data, np.int64)
            subtracts = node["subtracts"]
            for item in range(2 * len(cells)):
                own[item] = own[item] - summed[item] if subtracts else summed[item]
            # A split whose children `max_delta_step` clips alike has no gain, but may have one further down.
            floor = found["gain"] = unsplit * (1 - _NOISE)
            found["categories"] = found["last_left"] = found["missing_left"] = 0
            if not feature["nominal"]:
                rival = unsplit + best[place]["gain"] if allowed[place, number] else np.inf
                for turn in range(1 + feature["has_missing"]):
                    _scan_codes(rules, node, feature, cells, 2 * turn - 1, found, rival)
                if not cells[0, 1] and not cells[0, 0]:
                    found["missing_left"] = 2 * found["left_hessian"] >= node["hessian"]
            elif len(cells) <= rules["max_cat_to_onehot"]:
                _scan_singles(rules, node, cells, found, scratch[0])
            else:
                for turn in range(2):
                    _scan_sets(rules, node, cells, 1 - 2 * turn, found, scratch, ratios)
            candidates[place, number] = found["gain"] > floor
            found["feature"], found["gain"] = number, found["gain"] - unsplit
            gains = found["gain"] > unsplit * _NOISE and found["gain"] > best[place]["gain"]
            if gains and allowed[place, number]:
                best[place] = found
                for member in range(found["categories"]):
                    categories[place, member] = scratch[0, member]

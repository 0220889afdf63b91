from dataclasses import replace

import numpy as np
import pytest
from support.images import BOTTOM, TOP, add_alpha, draw_label, get_max_abs_error, make_inspection

from critic_core.crops import cut, plan_crops
from critic_core.detection.annotations import apply_reference_boxes, create_box_findings
from critic_core.imaging.buckets import get_buckets
from critic_core.imaging.geometry import Box, Size
from critic_core.imaging.resampling import resize_image
from critic_core.regions import Inspection


def make_random_box(rng, size):
    corner = rng.integers(0, size)
    return Box(*map(int, corner), *map(int, corner + rng.integers(1, np.array(size) - corner + 1)))


@pytest.mark.parametrize("seed", range(100))
def test_plan_crops_contains_findings_without_stretching(seed):
    rng = np.random.default_rng(seed)
    size, view = (Size(*map(int, np.exp(rng.uniform(3, 8.5, 2)))) for _ in range(2))
    image, reference = (np.broadcast_to(np.float32(0), (s.height, s.width, 3)) for s in (size, view))
    count = rng.integers(1, 7)
    unlocated = Inspection(
        image, (reference,), "defects", create_box_findings([make_random_box(rng, size) for _ in range(count)], size)
    )
    inspection = apply_reference_boxes(unlocated, [make_random_box(rng, view) for _ in range(count)])
    pairs = plan_crops(inspection)
    assert sorted(map(id, inspection.findings)) == sorted(id(f) for pair in pairs for f in pair.findings)
    for pair in pairs:
        assert pair.size in get_buckets()
        for box, bounds in ((pair.box, size), (pair.reference_box, view)):
            assert abs(box.width * pair.size.height - box.height * pair.size.width) <= max(pair.size)
            assert box.width > bounds.width or 0 <= box.x0 < box.x1 <= bounds.width
            assert box.height > bounds.height or 0 <= box.y0 < box.y1 <= bounds.height
        for finding in pair.findings:
            assert (
                finding.box.intersection_over_area(pair.box)
                == finding.source.box.intersection_over_area(pair.reference_box)
                == 1
            )


def test_plan_crops_groups_only_adjacent_findings():
    image = draw_label()
    adjacent_box = TOP.translate(20, 20)
    pairs = plan_crops(make_inspection(image, image, TOP, BOTTOM, adjacent_box))
    assert [[f.box for f in pair.findings] for pair in pairs] == [[TOP, adjacent_box], [BOTTOM]]
    assert all(pair.box.area < 4 * Box.union(f.box for f in pair.findings).area for pair in pairs)


def test_cut_returns_same_area_of_full_resolution_reference():
    image = draw_label()
    unlocated = make_inspection(image, image, TOP)
    large = replace(unlocated, references=(resize_image(image, Size(1260, 900)),))
    inspection = apply_reference_boxes(large, [[3 * edge for edge in TOP]])
    (pair,) = plan_crops(inspection, 256)
    reference, target = cut(inspection, pair)
    assert pair.reference_box.width == pytest.approx(3 * pair.box.width, abs=3)
    assert Size.from_image(reference) == Size.from_image(target) == pair.size
    assert np.abs(reference - target).mean() < 0.02


def test_cut_ignores_colors_under_zero_alpha():
    alpha = (draw_label(plain=True).mean(2) < 0.5).astype(np.float32)
    crops = []
    for hidden in (0, 0.7):
        artwork = add_alpha(np.repeat(hidden * (1 - alpha[..., None]), 3, 2), alpha)
        inspection = make_inspection(draw_label(), artwork, TOP)
        crops.append(cut(inspection, plan_crops(inspection, 128)[0])[0])
    assert get_max_abs_error(*crops) == 0
    assert np.ptp(crops[0]) > 0.9


def test_plan_crops_skips_doubtful_and_unlocated_findings():
    inspection = make_inspection(draw_label(), draw_label(), TOP, BOTTOM)
    first, second = inspection.findings
    assert not plan_crops(replace(inspection, findings=(replace(first, doubtful=True), replace(second, source=None))))


@pytest.mark.parametrize(("resolution", "expected_count"), [(1024, 1), (256, 2)])
def test_plan_crops_packs_distant_findings_unless_downscaled(resolution, expected_count):
    inspection = make_inspection(draw_label(), draw_label(), TOP, BOTTOM)
    assert len(plan_crops(inspection, resolution, pack=True)) == expected_count


def test_plan_crops_does_not_pack_findings_of_different_instances():
    inspection = apply_reference_boxes(make_inspection(draw_label(), draw_label(), TOP, BOTTOM), [TOP, TOP])
    assert len(plan_crops(inspection, pack=True)) == 2

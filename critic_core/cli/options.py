"""The options that several subcommands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .. import defaults

_EXIT_CODES = (
    "Exit code: 0 every image is clean or fixed; 1 some have defects, need review or show another product; "
    "2 the run could not start or continue; 3 some job ended in an error."
)
_BOX = "X0,Y0,X1,Y1"


def add_batch_parser(subcommands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    """Add a subcommand with the options of both `check` and `fix`."""
    parser = subcommands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", epilog=_EXIT_CODES)
    add = parser.add_argument
    add("reference", nargs="?", type=Path, metavar="REFERENCE", help="a photo or PDF of the product, or a directory")
    add("generated", nargs="?", type=Path, metavar="GENERATED", help="the generated image, or a directory of them")
    add("--view", action="append", default=[], type=Path, metavar="FILE", help="another view of the product")
    add("--sensitivity", type=float, default=defaults.SENSITIVITY, help="from 0 to 1 (default %(default)s)")
    add("--overwrite", action="store_true", help="let outputs replace existing files other than inputs")

    add = parser.add_argument_group("regions in place of detection").add_argument
    add("--box", dest="boxes", action="append", metavar=_BOX, help="a defective area")
    add("--mask", type=Path, metavar="FILE", help="white where the image is defective")
    add("--part", metavar="WORDS", help="a defective part by name, for the VLM to find")
    add("--reference-box", dest="reference_boxes", action="append", metavar=_BOX, help="one for each region, in order")
    add("--reference-view", type=int, metavar="N", help="the view that those boxes are in, from 0")

    add = parser.add_argument_group("decisions on the automatic findings").add_argument
    for verb, description in (
        ("add", "add this region"),
        ("reject", "drop the findings here, and leave these pixels unchanged"),
        ("accept", "apply the doubtful finding or rolled-back repair here"),
    ):
        add(f"--{verb}-boxes", f"--{verb}-box", action="append", metavar=_BOX, help=description)
    add("--add-mask", type=Path, metavar="FILE", help="add the regions of this mask")
    add("--corner-pins", metavar="JSON", help='{"generated": [[x, y], ...], "reference": [...]}, four points each')

    add = parser.add_argument_group("batches").add_argument
    add("--jobs", type=Path, metavar="FILE", help="JSON Lines or CSV, in place of REFERENCE and GENERATED")
    add("--report", type=Path, metavar="FILE", help="write JSON Lines here, and resume from it; - prints them")
    add("--restart", action="store_true", help="run jobs again that the report shows as complete")
    add("--best", action="store_true", help="name the image with the highest fidelity for each reference")

    add = add_model_options(parser, "detects, locates and tags").add_argument
    add("--vlm-roles", metavar="ROLES", help="default detect,find,tag")
    return parser


def add_model_options(parser: argparse.ArgumentParser, vlm_use: str) -> argparse._ArgumentGroup:
    """Add the options that `model_setup` reads."""
    group = parser.add_argument_group("device, models and an optional vision-language model (VLM)")
    add = group.add_argument
    add("--device", help="such as cpu, mps or cuda:1 (default: an accelerator if there is one)")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), help="default auto: by device")
    add("--models", type=Path, metavar="DIRECTORY", help="where the detector's models are stored")
    add("--vlm", nargs="?", const=defaults.VLM, metavar="MODEL", help=f"{vlm_use} (with no name, {defaults.VLM})")
    add("--vlm-server", nargs="?", const="", metavar="URL", help="query this server (default IMAGECRITIC_VLM_URL)")
    add("--vlm-convention", metavar="NAME", help="thousandths, pixels or thousandths_yx (default: from the model)")
    parser.set_defaults(vlm_roles=None)
    return group

"""Which images of a folder are for training, by the rules of the tools that lay such folders out.

kohya reads only the images directly in folders named like `10_sks dog`. OneTrainer and ai-toolkit
keep masks and control images beside or below the training images.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from steadytrain.errors import InputError

MAX_REPEATS = 1000
KOHYA_NAME = re.compile(r"([0-9]+)_(.*)")
_USUAL_SIDES = (256, 384, 512, 640, 768)
_SIZE = re.compile(r"(px|pixels?|res|resolution|x?_?\d{3,4}(px)?)([\W_].*)?", re.IGNORECASE)
_COMPANION = re.compile(r".*-(mask|cond)label\d*")
_SET_ASIDE = re.compile(
    r"_controls|reg|reg(ulari[sz]ation)?[\W_]?(images?|imgs?|data)|regulari[sz]ation|"
    r"class[\W_]?(images|data)|[\W_]*(reject(s|ed)?|discard(ed)?|trash|unused|excluded?|removed)",
    re.IGNORECASE,
)
# These may also be the subject of a folder, whose images then have captions.
_OF_TOOLS = re.compile(
    r"(mask|control|conditioning|depth|sample|output|preview)s?([\W_]?(images?|\d+))?",
    re.IGNORECASE,
)


class Subset(NamedTuple):
    repeats: int = 1
    caption: str = ""
    """For images that have none."""
    is_kohyas: bool = False


def is_companion(image: Path) -> bool:
    """Whether it is OneTrainer's mask or control image for another."""
    return bool(_COMPANION.fullmatch(image.stem))


def subset_of(folder: Path) -> Subset:
    """What the name of a folder that holds images asks for."""
    match = KOHYA_NAME.fullmatch(folder.absolute().name)
    if not match or (int(match[1]) >= _USUAL_SIDES[0] and _SIZE.fullmatch(match[2])):
        return Subset()
    if (repeats := int(match[1])) > MAX_REPEATS or repeats in _USUAL_SIDES:
        raise InputError(
            f"To kohya, the name of {folder} asks for {repeats:,} repeats of each image, but that "
            f"looks like a size or a year. Rename it, as in 1_{match[2]}."
        )
    return Subset(repeats, match[2], True)


def reasons_to_skip(
    root: Path, images: Mapping[Path, Collection[Path]], captioned: Collection[Path]
) -> dict[Path, str]:
    """By image. `images` has those of each folder that holds any, from `root` down."""

    def set_aside(folder: Path) -> str | None:
        names, own = folder.relative_to(root).parts, images[folder]
        if name := next(filter(_SET_ASIDE.fullmatch, names), None):
            if name.lower().startswith(("reg", "class")):
                return "regularisation images are not supported"
            return f"a folder named {name} is not training data"
        if not names or any(image in captioned for image in own):
            return None
        stems = {image.stem for image in images.get(folder.parent, ()) if image in captioned}
        if any(map(_OF_TOOLS.fullmatch, names)) or all(image.stem in stems for image in own):
            return "it has no captions, and looks like masks, control images or samples"
        return None

    aside = {folder: why for folder in images if (why := set_aside(folder))}
    aside = aside if len(aside) < len(images) else {}  # they are all that was given
    reasons = {image: why for folder, why in aside.items() for image in images[folder]}
    others = images.keys() - aside.keys()
    if subsets := {folder for folder in others if subset_of(folder).is_kohyas}:
        why = "kohya reads only the images directly in a folder such as '10_sks dog'"
        parents = {subset.parent for subset in subsets}
        for folder in others - subsets:
            # Beside such folders, images with captions of their own were put there for training.
            if not (folder in parents and any(image in captioned for image in images[folder])):
                reasons |= dict.fromkeys(images[folder], why)
    return reasons

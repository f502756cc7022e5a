"""What the folders above some images mean: which are splits, and which are classes."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mirepr.messages import tell

Folders = tuple[str, ...]  # from the root down to an image

_SPLIT_WORDS = {
    "unlabelled": "unlabell?ed",
    "train": "train|training|trainval|labell?ed",
    "test": "test|testing",
    "val": "val|valid|validation|eval|evaluation|dev|holdout",
}
_SPLIT_NAMES = {
    role: re.compile(rf"(?<![a-z])({words})(set|data|images?|imgs?)?(?![a-z])") for role, words in _SPLIT_WORDS.items()
}


class Place(NamedTuple):
    split: str  # "train" or "test"
    label: str | None  # the class's folder


def split_role(name: str) -> str | None:
    """The role of "training_set", "Test" or "val2017": one of train, test, val and unlabelled."""
    plain = unicodedata.normalize("NFKC", name).casefold()
    return next((role for role, pattern in _SPLIT_NAMES.items() if pattern.search(plain)), None)


def folder_key(name: str) -> str:
    """Folder names match as they would on any file system."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def read_layout(folders: Collection[Folders], root: str) -> dict[Folders, Place]:
    """The place of each folder's images. Folders that are not used are left out, and named in a message."""
    below = _unwrapped({folder: folder for folder in folders})
    holders = {path[0] for path in below.values() if len(path) > 1 and folder_key(path[1]) in ("train", "training")}
    if len(holders) > 1 and all(len(path) > 1 and _is_plain_split(path[1]) for path in below.values()):
        below = {folder: (path[1], path[0], *path[2:]) for folder, path in below.items()}  # as in cat/train
    elif len(holders) == 1 and _holds_the_splits(min(holders), below.values()):
        # Whatever lies beside the one folder that holds the splits is then not used.
        below = {folder: path[1:] if _first(path) in holders else path for folder, path in below.items()}
    tops: dict[str, dict[Folders, Folders]] = defaultdict(dict)
    for folder, path in below.items():
        tops[_first(path)][folder] = path[1:]

    roles = _roles({name: inside.values() for name, inside in tops.items()})
    if not roles:
        _warn_of_like_subfolders(tops, root)
        return _as_training(below)

    places: dict[Folders, Place] = {}
    others = [name for name in tops if name not in roles]
    if "train" not in roles.values():
        places = _as_training(_unwrapped({folder: below[folder] for name in others for folder in tops[name]}))
    elif others:
        names = ", ".join(name or "the folder itself" for name in sorted(others)[:10])
        warnings.warn(f"{root} has a folder for training, so the images in these are not used: {names}", stacklevel=2)
    for name, role in roles.items():
        if role == "train":
            places |= _as_training(_unwrapped(tops[name]))
        elif role == "unlabelled":
            places |= dict.fromkeys(tops[name], Place("train", None))
    return places | _test_places(tops, roles, {folder_key(place.label) for place in places.values() if place.label})


def _first(path: Folders) -> str:
    return path[0] if path else ""


def _is_plain_split(name: str) -> bool:
    return any(re.fullmatch(words, folder_key(name)) for words in _SPLIT_WORDS.values())


def _holds_the_splits(top: str, paths: Collection[Folders]) -> bool:
    roles_inside = {split_role(path[1]) for path in paths if len(path) > 1 and path[0] == top}
    return len(roles_inside - {None}) > 1 and not any(split_role(_first(path)) for path in paths)


def _unwrapped(paths: dict[Folders, Folders]) -> dict[Folders, Folders]:
    """Without any folder that is the only one at its level and has folders inside, as unpacking an archive adds."""
    while len({path[0] for path in paths.values() if path}) == 1 and any(len(path) > 1 for path in paths.values()):
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths


def _as_training(paths: dict[Folders, Folders]) -> dict[Folders, Place]:
    return {
        folder: Place("train", path[0] if path and split_role(path[0]) != "unlabelled" else None)
        for folder, path in paths.items()
    }


def _roles(tops: Mapping[str, Collection[Folders]]) -> dict[str, str]:
    """The role of each top folder that is a split. There are none if the top folders are classes."""
    roles = {name: role for name in tops if (role := split_role(name))}
    # Among many classes, "bullet train" and "test tube" are two more.
    if 2 * len(roles) < len(set(tops) - {""}):
        roles = {name: role for name, role in roles.items() if _is_plain_split(name)}
    others = set(tops) - {""} - set(roles)
    if "train" in roles.values():
        # Beside "bus" and "car", "train" is a class. With classes inside it, or beside "test", it is a split.
        inside = {path for name in roles for path in tops[name] if path}
        return roles if len(inside) > bool(others) or len(set(roles.values())) > 1 else {}
    if others:
        # Beside "invalid", "valid" is a class. It is a split if it holds classes that the other folders have.
        elsewhere = {folder_key(part) for name in others for path in tops[name] for part in (name, *path)}
        shared = {folder_key(part) for name in roles for path in tops[name] for part in path} & elsewhere
        return roles if len(shared) > 1 or set(roles.values()) == {"unlabelled"} else {}
    if not any(any(tops[name]) for name in roles):
        return {}
    first = min(roles, key=lambda name: roles[name] != "val")
    tell(f"No folder is named train, so {first} is trained on.")
    return roles | {first: "train"}


def _test_places(
    tops: dict[str, dict[Folders, Folders]], roles: dict[str, str], classes: set[str]
) -> dict[Folders, Place]:
    """Of the test folders, or of the validation folders if those alone have the training classes."""
    found: dict[str, dict[Folders, Place]] = defaultdict(dict)
    for name, role in roles.items():
        if role in ("test", "val"):
            paths = _unwrapped(tops[name])
            has_classes = len({path[0] for path in paths.values() if path}) > 1
            for folder, path in paths.items():
                known = next((part for part in tops[name][folder] if folder_key(part) in classes), None)
                found[role][folder] = Place("test", path[0] if has_classes and path else known)
    if not found:
        return {}

    def is_labelled(role: str) -> bool:
        return any(place.label and folder_key(place.label) in classes for place in found[role].values())

    chosen = min(found, key=lambda role: (not is_labelled(role), role))
    if len(found) > 1:
        used, unused = ([name for name in roles if roles[name] == role] for role in sorted(found, key=chosen.__ne__))
        tell(f"The test images are those in {', '.join(used)}. Those in {', '.join(unused)} are not used.")
    return found[chosen]


def _warn_of_like_subfolders(tops: dict[str, dict[Folders, Folders]], root: str) -> None:
    inner = [{folder_key(path[0]) for path in inside.values() if path} for name, inside in tops.items() if name]
    if len(inner) > 1 and len(shared := set.intersection(*inner)) > 1:
        outer, both = ", ".join(sorted(filter(None, tops))[:4]), ", ".join(sorted(shared)[:4])
        warnings.warn(
            f"the folders in {root} ({outer}) are the classes, though each holds the same subfolders ({both}). "
            "If those are the classes, name the outer folders train and test, or give a table of paths and labels",
            stacklevel=3,
        )

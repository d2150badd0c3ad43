"""Which file each image of an annotation file is. Tools save paths as the labeller had them."""

from __future__ import annotations

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Dict, Iterator, List, Sequence, Tuple
from urllib.parse import unquote

from trt_deform.errors import InputError
from trt_deform.formats import images
from trt_deform.formats.coco import Picture

from .pairing import some

#: A folder's path, in parts.
_Parts = Tuple[str, ...]
#: A folder's files, by their names without case; images also without their endings.
_Listing = Dict[str, List[Path]]

_SPLIT = re.compile(
    r"(?:(?:images?|labels?|obj)[_-]?)?(train|val|test)(?:ing|id|idation)?[_-]?"
    r"(?:\d*|images|labels|set|data)"
)
#: Label Studio puts eight random digits before a name. A date or a counter is part of the name.
_PREFIX = re.compile(r"(?!0000|(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)")
_NAME_ONE = "Name the folder that holds only this set's images."


def locate(pictures: Sequence[Picture], folder: Path) -> list[Path]:
    """Each image's file under `folder`."""
    found = search([[picture.file_name] for picture in pictures], folder)
    if missing := [repr(p.file_name) for p, file in zip(pictures, found) if file is None]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the {len(pictures)} images that are listed: "
            f"{some(missing)}.",
            "Copy them there, name the right folder, or take them out of the annotations.",
        )
    return list(filter(None, found))


def search(choices: Sequence[Sequence[str]], folder: Path) -> list[Path | None]:
    """For each image, the file under `folder` of the first of its paths whose name is there.

    A name may lack its ending. Images that are listed in one folder are taken from one folder, so
    that a missing image is never replaced by its namesake elsewhere.
    """
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.", "Name the folder of the images.")
    tree = _Tree(folder)
    paths = (list(map(_path_in, texts)) for texts in choices)
    listed = [next((path for path in each if tree.has(path.name)), each[0]) for each in paths]
    groups = defaultdict(list)
    for path in listed:
        groups[path.parent].append(path.name)
    homes = {parent: tree.homes(parent, names) for parent, names in groups.items()}
    tree.check_apart(homes)
    files = [tree.file(homes[path.parent], path.name) for path in listed]
    named: dict[Path, PurePosixPath] = {}
    for file, path in zip(files, listed):
        if file is None:
            continue
        name = file.name if path.name == file.stem else path.name
        beside = Path(os.path.abspath(folder)).parent / path.parent.name / name
        is_namesake = path.parent.name not in ("", "..", file.parent.name) and beside.is_file()
        if is_namesake and not filecmp.cmp(file, beside, shallow=False):
            raise InputError(f"The image {path} may be {beside}, and not {file}.", _NAME_ONE)
        if named.setdefault(file, path) != path:
            raise InputError(
                f"Both {named[file]} and {path} would be the image {file}.",
                "Name the folder that these paths start from.",
            )
    return files


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder in and below `root`, through links too, with the names of its files."""
    for parent, folders, names in os.walk(root, followlinks=True):
        real = Path(parent).resolve()
        around = (real, *real.parents)  # a link to one of these would never end
        folders[:] = sorted(name for name in folders if Path(parent, name).resolve() not in around)
        yield Path(parent), sorted(names)


def split_of(folder: Path) -> str | None:
    return _split(_plain(Path(os.path.abspath(folder)).parts))


def _path_in(text: str) -> PurePosixPath:
    """Label Studio lists a local file as a query, and a stored one by a signed address."""
    if local := re.search(r"local-files[/\\]?\?d=(.*)", text):
        text = unquote(local[1])
    return PurePosixPath(re.sub(r"^(\w+://.*?)\?.*", r"\1", text).replace("\\", "/"))


def _keys(name: str) -> Iterator[str]:
    """The keys under which a listed name may be in a listing, the likeliest first."""
    yield _folded(name)
    name = re.split(r"[/\\]", unquote(name))[-1].strip()
    yield _folded(name)
    while prefix := _PREFIX.match(name):
        name = name[prefix.end() :]
        yield from (_folded(name), _uploaded(name))


def _uploaded(name: str) -> str:
    """As Label Studio rewrites the name of an upload, under a key that is no file's name."""
    return "/" + re.sub(r"[^-\w.]", "", _folded(name).strip().replace(" ", "_"))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _plain(parts: Sequence[str]) -> _Parts:
    return tuple(_folded(unquote(part)).strip() for part in parts)


def _shared_end(first: _Parts, second: _Parts) -> int:
    return [*(a == b for a, b in zip(first[::-1], second[::-1])), False].index(False)


def _split(parts: _Parts) -> str | None:
    """Which of train, val and test a folder is for, by its own name or its parent's."""
    return next((found[1] for part in parts[:-3:-1] if (found := _SPLIT.fullmatch(part))), None)


class _Tree:
    """The files in a folder and below it."""

    def __init__(self, root: Path) -> None:
        self._root, self._above = root, _plain(Path(os.path.abspath(root)).parts)
        self._listings: dict[_Parts, _Listing] = {}
        self._by_last: dict[_Parts, list[_Parts]] = defaultdict(list)
        for parent, names in walk(root):
            place = parent.relative_to(root).parts
            self._by_last[_plain(place[-1:])].append(place)
            listing = self._listings[place] = defaultdict(list)
            for file in map(parent.joinpath, names):
                forms = [file.name, *([file.stem] if images.format_of(file) else ())]
                for key in {*map(_folded, forms), *map(_uploaded, forms)}:
                    listing[key].append(file)
        self._known = {key for listing in self._listings.values() for key in listing}

    def has(self, name: str) -> bool:
        return not self._known.isdisjoint(_keys(name))

    def _likeness(self, listed: PurePosixPath, place: _Parts) -> int:
        """How many of their last parts agree; -1 if they are different folders."""
        theirs, ours = _plain(listed.parts), _plain(place)
        shared = _shared_end(theirs, self._above + ours)
        if shared < min(len(theirs), len(ours)):
            return -1
        splits = _split(theirs), _split(self._above + ours)
        is_other = shared < len(theirs) and all(splits) and splits[0] != splits[1]
        return -1 if is_other else shared

    def homes(self, listed: PurePosixPath, names: Sequence[str]) -> list[_Parts]:
        """The folders in which to look for the images `names` of the folder `listed`."""
        last = _plain(listed.parts[-1:])
        places = [(), *self._by_last[last]] if last else list(self._listings)
        likeness = {place: self._likeness(listed, place) for place in places}
        best = max(*likeness.values(), 0)
        held = {
            place: {name for name in names if self._matches(place, name)}
            for place in places
            if likeness[place] == best
        }
        holders = [place for place in held if held[place]]
        if listed.parts in holders:
            return [listed.parts]
        if len(holders) > 1:
            self._check_spread(listed, {place: held[place] for place in holders})
        return holders

    def _check_spread(self, listed: PurePosixPath, held: dict[_Parts, set[str]]) -> None:
        """A set may be sorted into folders, as by class, if they hold nothing but the set."""
        taken = {f for place, names in held.items() for n in names for f in self._matches(place, n)}
        files = (f for place in held for same in self._listings[place].values() for f in same)
        others = (f for f in files if f not in taken and f.name[0] != "." and images.format_of(f))
        splits = {_split(_plain(place)) for place in held}
        if len(splits) > 1 or any(others):
            raise InputError(
                f"The images listed{f' in {listed}' * bool(listed.parts)} could be those of any of "
                f"{some(self._root.joinpath(*place) for place in sorted(held))}.",
                _NAME_ONE,
            )

    def check_apart(self, homes: dict[PurePosixPath, list[_Parts]]) -> None:
        """Several listed folders may have been poured into the root, unless it is one of them."""
        poured = {path: self._likeness(path, ()) for path in homes if () in homes[path]}
        for path, likeness in poured.items():
            if likeness < min(max(poured.values()), len(path.parts)):
                homes[path] = []

    def _matches(self, place: _Parts, name: str) -> list[Path]:
        listing = self._listings[place]
        files = next((listing[key] for key in _keys(name) if key in listing), [])
        return [file for file in files if name in (file.name, file.stem)] or files

    def file(self, homes: Sequence[_Parts], name: str) -> Path | None:
        files = [file for place in homes for file in self._matches(place, name)]
        if len(files) > 1:
            raise InputError(f"The image {name} could be any of {some(sorted(files))}.", _NAME_ONE)
        return files[0] if files else None

"""The numbered run folders of a retraining, and the file that names the one in service."""

from typing import Any

from .errors import SnowglmError
from .ledger import Sighting
from .run_folder import Run, version_in_service
from .storage import Location, json_bytes
from .workspace import (
    CURRENT,
    MANIFEST,
    WORK,
    finish_interrupted_swap,
    is_litter,
    owning,
    read_manifest,
    workspace,
)

_LAST_LOOK = "shards.json"


class Versions:
    def __init__(self, location: Location) -> None:
        self.location = location

    def refuse_other_content(self) -> None:
        if manifest := read_manifest(self.location):
            owner = manifest["command"]
            raise SnowglmError(
                f"the output {self.location} belongs to `snowglm {owner}`: choose another"
            )
        for info in self.location.children():
            name = info.base_name
            is_version = name.isdecimal() and not info.is_file
            if not (is_version or name in (CURRENT, _LAST_LOOK, WORK) or is_litter(name)):
                raise SnowglmError(
                    f"the output {self.location} holds {name}, which snowglm did not write: move "
                    "that away, or choose another output"
                )

    def manifests(self) -> dict[str, dict[str, Any]]:
        """Of the finished versions, by name, oldest first."""
        found = {}
        for name in sorted(
            (i.base_name for i in self.location.children() if i.base_name.isdecimal()), key=int
        ):
            finish_interrupted_swap(self.location / name)
            if manifest := read_manifest(self.location / name):
                if "version" not in manifest:
                    raise SnowglmError(
                        f"{self.location / name} was not written by `snowglm retrain`"
                    )
                found[name] = manifest
        return found

    @property
    def in_service(self) -> str | None:
        return version_in_service(self.location) if (self.location / CURRENT).exists() else None

    def run(self, name: str) -> Run:
        return Run.at(self.location / name)

    def serve(self, name: str) -> None:
        (self.location / CURRENT).write(f"{name}\n".encode())

    @property
    def last_look(self) -> list[Sighting]:
        """The input files as last seen. It spares hashing them again, and shows what has gone."""
        file = self.location / _LAST_LOOK
        return file.read_json() if file.exists() else []

    def remember(self, sightings: list[Sighting]) -> None:
        if sightings != self.last_look:
            (self.location / _LAST_LOOK).write(json_bytes(sightings))

    def keep_only(self, count: int, candidate: str) -> None:
        """Delete all but the latest versions, the one in service and the present candidate."""
        for name, manifest in list(self.manifests().items())[:-count]:
            if name not in (self.in_service, candidate):
                with workspace(self.location / name, MANIFEST, None) as space:
                    space.withdraw(manifest)
                (self.location / name).delete_if_empty()


def roll_back(location: Location, to: str | None) -> str:
    """Put a version in service: by default the one that the present one was trained from."""
    versions = Versions(location)
    if versions.in_service is None:
        raise SnowglmError(
            f"{location} is not the output of `snowglm retrain`: it has no {CURRENT}"
        )
    with owning(location):
        manifests = versions.manifests()
        wanted = to or versions.run(versions.in_service).manifest["version"]["parent"]
        if wanted is None:
            raise SnowglmError(
                f"version {versions.in_service} has no earlier one: --to names another"
            )
        name = next((n for n in manifests if wanted.isdecimal() and int(n) == int(wanted)), None)
        if name is None:
            raise SnowglmError(f"{location} has no version {wanted}. It has {', '.join(manifests)}")
        if not versions.run(name).files.are_in_place():
            raise SnowglmError(f"version {name} is damaged")
        versions.serve(name)
        return name

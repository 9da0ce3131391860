"""Where a model's files are: a folder, or one commit of a Hub repository."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Self

from memojax.errors import UserError, first_line

PATH_STARTS = ("/", ".", "~")  # No Hub id starts so.


@dataclasses.dataclass(frozen=True)
class Location:
    """A folder on this machine. For a Hub repository it is the cache's, to which a file comes when it is asked for."""

    name: str  # as the user gave it
    folder: Path
    commit: str | None = None  # None for a local folder

    @classmethod
    def locate(cls, name: str, commit: str | None, filenames: tuple[str, ...]) -> Self | None:
        """Returns the folder of that name, or else the Hub repository if it has one of the files."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder.resolve())
        revision = commit or name.partition("@")[2] or None
        found = None if name.startswith(PATH_STARTS) else _download_first(name, filenames, revision)
        return cls(name, found.parent, found.parent.name) if found else None

    def find(self, *filenames: str) -> Path | None:
        """Returns the first of these files that is there, which is downloaded if need be."""
        if self.commit:
            return _download_first(self.name, filenames, self.commit)
        return next(filter(Path.is_file, map(self.folder.joinpath, filenames)), None)

    def find_weights(self, filenames: tuple[str, ...]) -> list[Path]:
        """Returns the first of these files that is there or, if that is an index, the shards that it lists."""
        hint = f"; if you are offline, first run `memojax fetch --model={self.name}` online" if self.commit else ""
        path = self.find(*filenames)
        if path is None:
            wanted = " or ".join(name for name in filenames if not name.endswith(".json"))
            raise UserError(f"{self.name} has no {wanted}{hint}")
        if path.suffix != ".json":
            return [path]
        try:
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError) as error:
            raise UserError(f"{self.name}: cannot read {path.name}: {error}") from error
        for shard in shards:
            if Path(shard).name != shard or not self.find(shard):
                raise UserError(f"{self.name}: the shard {shard} is missing{hint}")
        return [self.folder / shard for shard in shards]


def _download_first(name: str, filenames: tuple[str, ...], revision: str | None) -> Path | None:
    """Downloads the first of the files that a Hub repository has, and returns its place in the cache."""
    from huggingface_hub import errors, hf_hub_download

    try:
        for filename in filenames:
            with contextlib.suppress(errors.EntryNotFoundError):
                return Path(hf_hub_download(name.partition("@")[0], filename, revision=revision))
        return None
    except errors.RevisionNotFoundError as error:
        raise UserError(f"unknown model {name}: the Hub has no revision {revision!r} of it") from error
    except errors.GatedRepoError as error:
        raise UserError(f"{name} is gated: accept its terms on the Hub and run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(f"unknown model {name}: it is neither a folder nor a model on the Hub") from error
    except Exception as error:  # A broken connection raises the errors of whichever HTTP library the Hub's uses.
        raise UserError(f"cannot download {filename} of {name}: {first_line(error)}; run the command again") from error

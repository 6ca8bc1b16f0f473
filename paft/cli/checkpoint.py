"""``paft checkpoint``: look at, check, thin out and convert the checkpoints in a folder or URL."""

import contextlib
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paft.checkpoint.internal import CheckpointError, DamagedError, listing
from paft.cli.numbers import count, positive_count
from paft.cli.options import AsJson
from paft.cli.terminal import byte_bar, print_columns, print_json, refuse, size, tell
from paft.text import counted, printable

if TYPE_CHECKING:
    from paft.checkpoint.internal import Listed, Name, Storage

app = typer.Typer(
    help="List, check, prune, export and import checkpoints.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Url = Annotated[str, typer.Argument(metavar="URL", help="A checkpoint folder or fsspec URL.")]
Step = Annotated[
    int | None, typer.Option(parser=count, metavar="N", help="This step, and not the newest.")
]


class Format(StrEnum):
    safetensors = "safetensors"
    dcp = "dcp"


@app.command()
def ls(url: Url, as_json: AsJson = False) -> None:
    """List the checkpoints, oldest first."""
    from paft.checkpoint.internal import catalog, overview

    with _opened(url) as storage:
        rows = [overview.listed(storage, name) for name in catalog.names(storage)]
    if as_json:
        print_json(rows)
    elif rows:
        _print_checkpoints(rows)
    else:
        tell(f"there is no checkpoint in {storage}")


@app.command()
def show(url: Url, step: Step = None, as_json: AsJson = False) -> None:
    """Describe a checkpoint and each of its tensors."""
    from paft.checkpoint.internal import catalog, overview

    with _opened(url) as storage:
        shown = overview.shown(storage, catalog.find(storage, step))
    if as_json:
        print_json(shown)
        return
    _print_checkpoints([shown])
    typer.echo(f"\nEntries: {printable(', '.join(shown.entries))}")
    if shown.parent_branch:
        parent = printable(shown.parent_branch)
        typer.echo(f"Its branch began from step {shown.parent_step} of branch {parent}.")
    typer.echo()
    print_columns(
        ["TENSOR", "TYPE", "SHAPE", "SHARDS", "SIZE", "STORED"],
        [
            [t.name, t.dtype, list(t.shape), t.shards, size(t.raw_bytes), size(t.stored_bytes)]
            for t in shown.tensors
        ],
    )


@app.command()
def verify(
    url: Url,
    step: Annotated[int | None, typer.Option(parser=count, metavar="N", help="Only this.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check every byte of every checkpoint. Exits with 1 if one is damaged."""
    from paft.checkpoint.internal import catalog

    rows = []
    with _opened(url) as storage:
        for name in reversed(catalog.candidates(storage, catalog.names(storage), step)):
            damage = _damage(storage, name)
            rows.append({"step": name.step, "name": str(name), "ok": not damage, "damage": damage})
            if not as_json:
                verdict = f"damaged: {printable(damage)}" if damage else "ok"
                typer.echo(f"step {name.step} (branch {name.branch}): {verdict}")
    if as_json:
        print_json(rows)
    if not all(row["ok"] for row in rows):
        raise typer.Exit(1)


@app.command()
def prune(
    url: Url,
    keep: Annotated[
        int | None, typer.Option(parser=positive_count, metavar="N", help="Keep the newest N.")
    ] = None,
    keep_every: Annotated[
        int | None,
        typer.Option(parser=positive_count, metavar="N", help="Also keep multiples of step N."),
    ] = None,
    idle: Annotated[
        bool, typer.Option("--idle", help="No job writes here: remove every unfinished upload.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Remove nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove old checkpoints and abandoned uploads, but nothing that a kept one needs."""
    from paft.checkpoint.internal import catalog, retention

    if keep_every and not keep:
        refuse("--keep-every adds to the newest that are kept; give --keep too, such as --keep 1.")
    rule = retention.Retention(keep, keep_every)
    with _opened(url) as storage:
        names = catalog.names(storage)
        if len(rule.kept(names)) < len(names) and not dry_run:
            # The older ones are what a restore would fall back on.
            newest = sorted(retention.Retention(keep).kept(names), reverse=True)
            if all(_damage(storage, name) for name in newest):
                raise DamagedError(
                    f"the {counted(len(newest), 'checkpoint')} that --keep names would not "
                    "restore, so nothing was removed; see `paft checkpoint verify`, and keep more"
                )
        pruned = retention.prune(storage, rule, dry_run=dry_run, idle=idle)
        for name in {*names} & {*catalog.names(storage)} - rule.kept(names) - {*pruned.checkpoints}:
            tell(f"step {name.step} stays, as the last that is whole and has finite weights")
    steps = [name.step for name in pruned.checkpoints]
    if as_json:
        print_json({"steps": steps, "data_bytes": pruned.data_bytes, "dry_run": dry_run})
        return
    which = f" (of step {', '.join(map(str, steps))})" if steps else ""
    verb = "Would remove" if dry_run else "Removed"
    typer.echo(f"{verb} {counted(len(steps), 'checkpoint')}{which}: {size(pruned.data_bytes)}.")


@app.command()
def export(
    url: Url,
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A folder, or a .safetensors file.")
    ],
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="dcp is torch.distributed.checkpoint.")
    ] = Format.safetensors,
    step: Step = None,
    entry: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The part to export, such as model/policy.",
            show_default="model for safetensors, all for dcp",
        ),
    ] = None,
) -> None:
    """Write a checkpoint as safetensors or for torch.distributed.checkpoint."""
    path = _local(destination)
    with _opened(url) as storage, byte_bar("Exporting") as bar:
        from paft.checkpoint.internal import exporting

        step, path = exporting.export(
            storage, path, format.value, step=step, entry=entry, progress=bar, tell=tell
        )
    typer.echo(f"Exported step {step} to {printable(str(path))}.")


@app.command("import")
def import_(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="Safetensors, a torch.save or Lightning file, or a trainer's or DCP's folder.",
        ),
    ],
    url: Url,
    step: Annotated[
        int | None,
        typer.Option(parser=count, metavar="N", help="Its step.", show_default="a trainer's, or 0"),
    ] = None,
    entry: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Store all of it under this name."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out a top-level entry.")
    ] = None,
    tie: Annotated[
        list[str] | None,
        typer.Option(metavar="MISSING=KEY", help="Add a key that shares another's tensor."),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Rename an entry, or a part of a model's keys."),
    ] = None,
) -> None:
    """Make a first checkpoint from another format. Pickled code is never run."""
    from paft.checkpoint.internal import catalog

    path = _local(source)
    if wrong := [text for text in tie or () if "=" not in text]:
        refuse(f"--tie {wrong[0]}: write MISSING=KEY, such as lm_head.weight=embed.weight.")
    if wrong := [text for text in rename or () if "=" not in text]:
        refuse(f"--rename {wrong[0]}: write OLD=NEW, such as net=model or app/optim=optimizer.")
    ties = dict(text.split("=", 1) for text in tie or ())
    with _opened(url, may_be_new=True) as storage:
        taken = f"{storage} has checkpoints, which an import would supersede; give a new URL."
        if catalog.names(storage):
            refuse(taken)
        from paft.checkpoint.internal import OWN, Importer, folders, importing

        found: list[int] = []
        with byte_bar("Reading") as bar:
            state = importing.read_source(
                path,
                entry=entry,
                skip=skip or (),
                ties=ties,
                renames=[text.partition("=")[::2] for text in rename or ()],
                progress=bar,
                tell=tell,
                found_step=found.append,
            )
        if step is None:
            step = folders.step_of(path) or sum(found)
            if not step:
                importing.tell_of_counters(state, tell)
        with byte_bar("Storing"), Importer(url) as saver:
            # A restore proves that there is none, and then the save supersedes none that appears.
            if saver.restore({}) is not None:
                refuse(taken)
            saver.save(step, state).result()
    names = listing([name for name in state if name != OWN], most=20)
    typer.echo(printable(f"Imported {names} as step {step} of {storage}."))


@contextlib.contextmanager
def _opened(url: str, may_be_new: bool = False) -> Iterator["Storage"]:
    """The storage. A `CheckpointError` in the block ends the command with its message."""
    from paft.checkpoint.internal import Storage

    try:
        storage = Storage(url)
        if storage.local and not may_be_new and not Path(storage.url).is_dir():
            refuse(f"there is no folder {storage}.")
        yield storage
    except CheckpointError as error:
        refuse(" ".join(str(error).split()), 1 if isinstance(error, DamagedError) else 2)


def _local(text: str) -> Path:
    if "://" in text:
        refuse("other formats are read and written as local files only; give a path, not a URL.")
    return Path(text).expanduser()


def _damage(storage: "Storage", name: "Name") -> str | None:
    from paft.checkpoint.internal import chunks

    try:
        with byte_bar(f"Checking step {name.step}") as bar:
            chunks.verify(storage, name, bar)
    except DamagedError as error:
        return str(error)
    return None


def _print_checkpoints(rows: "list[Listed]") -> None:
    def note(row: "Listed") -> str:
        if row.damage:
            return f"damaged: {row.damage}"
        if row.non_finite:
            return f"not finite: {listing(row.non_finite, most=2)}"
        return f"delta on step {', '.join(map(str, row.needs))}" if row.needs else "base"

    print_columns(
        ["STEP", "BRANCH", "CREATED (UTC)", "RANKS", "SIZE", "STORED", "KIND"],
        [
            [
                row.step,
                row.branch,
                row.created and f"{row.created:%Y-%m-%d %H:%M:%S}",
                row.ranks,
                size(row.raw_bytes),
                size(row.stored_bytes),
                note(row),
            ]
            for row in rows
        ],
    )

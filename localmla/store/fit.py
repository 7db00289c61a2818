"""Where a model would run, and what size would keep it in memory. `localmla plan` is exact."""

from dataclasses import replace

from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.errors import InputError
from localmla.quant.job import Wanted
from localmla.quant.recipe import Recipe
from localmla.quant.sizing import Sizer, size_name
from localmla.reporting import Reporter
from localmla.sizes import GIB, show_file_size

IN_VRAM, FROM_DISK = "in VRAM", "from disk, slowly"
_OVERHEAD_BYTES = 2 * GIB  # the runtime, working space and a short context


def most_in_memory(budget: Budget) -> int:
    """The bytes of the largest model that is not read from disk."""
    return _vram_room(budget) + max(0, budget.ram_bytes - _OVERHEAD_BYTES)


def _vram_room(budget: Budget) -> int:
    return max(0, (budget.vram_bytes or 0) - _OVERHEAD_BYTES)


def where_it_runs(size_bytes: int, budget: Budget, table_bytes: int = 0) -> str:
    """Of its size, `table_bytes` are an n-gram table's, which is on disk in any case."""
    weight_bytes, vram_room = size_bytes - table_bytes, _vram_room(budget)
    if weight_bytes <= vram_room:
        return IN_VRAM
    if weight_bytes <= most_in_memory(budget):
        return "in VRAM and RAM" if vram_room else "in RAM"
    return FROM_DISK


def sized(wanted: Wanted, sizer: Sizer, reporter: Reporter) -> Wanted:
    """With the recipe that `--size` or `--fit` asks for."""
    if wanted.recipe != Recipe():
        raise InputError(
            "--size and --fit choose the scheme. Leave out any other, and any recipe or group size."
        )
    size = wanted.size_bytes or _room(sizer)
    if wanted.fits and sizer.folder_bytes(Recipe()) <= size:
        reporter.notice("The default scheme fits into this machine's memory.")
        return replace(wanted, fits=False)
    try:
        recipe = sizer.recipe(size)
    except InputError as error:
        if not wanted.fits:
            raise
        raise InputError(
            f"{error} Close other programs, or give --size and let it run partly from disk."
        ) from None
    reporter.notice(f"Choosing bits for {size_name(size).upper()}. {sizer.outlook(recipe)}")
    return replace(wanted, recipe=recipe, size_bytes=size, fits=False)


def offer_to_fit(sizer: Sizer, reporter: Reporter) -> None:
    """If the default recipe would be read from disk."""
    if sizer.folder_bytes(Recipe()) <= (size := _room(sizer)):
        return
    try:
        recipe = sizer.recipe(size)
    except InputError:
        return
    reporter.notice(
        f"In the default scheme, this model would not fit into memory. With --fit it would, in "
        f"{show_file_size(size)}. {sizer.outlook(recipe)}"
    )


def _room(sizer: Sizer) -> int:
    """The memory counts in two digits, so that a pull which resumes most likely finds the same."""
    memory = _leading_digits(max(1, most_in_memory(Budget.of(Options()))), 2)
    return _leading_digits(memory + sizer.table_bytes, 3)  # as many as its name has


def _leading_digits(number: int, digits: int) -> int:
    step: int = 10 ** max(0, len(str(number)) - digits)
    return number // step * step

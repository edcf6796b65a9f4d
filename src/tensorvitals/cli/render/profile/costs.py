"""Renders the most expensive layers, against the machine's peak rates."""

from rich.text import Text

from tensorvitals.analysis.performance.costs import Costs, ModuleCost, scaled
from tensorvitals.cli.output import columns, indented, plain

_SHOWN = 6
_HEADINGS = ("layer", "type", "FLOPs", "moved", "kept", "ms", "bound", "of peak")


def render(costs: Costs) -> list[Text]:
    title = plain("Cost", "bold")
    if costs.not_traced or not costs.modules:
        return [title + plain(f"  not known. {costs.not_traced}")]
    if peaks := costs.peaks:
        title += plain(
            f"  a step, against {scaled(peaks.flops_per_second, 'FLOP/s')} in {peaks.dtype} "
            f"and {scaled(peaks.bytes_per_second, 'B/s')} measured on {peaks.device}"
        )
    whole, *parts = costs.modules
    leaves = [module for module in parts if module.is_leaf]
    leaves.sort(key=lambda one: (one.seconds or 0, one.forward_flops), reverse=True)
    rows = [[plain(text, "dim") for text in _HEADINGS], *map(_row, [whole, *leaves[:_SHOWN]])]
    return [title, *indented(columns(rows, right=(2, 3, 4, 5, 7)))]


def _row(module: ModuleCost) -> list[Text]:
    cells = (
        module.name or "(model)",
        module.type,
        scaled(module.forward_flops + module.backward_flops),
        scaled(module.forward_bytes + module.backward_bytes, "B"),
        scaled(module.activation_bytes, "B"),
        "" if module.seconds is None else f"{module.seconds * 1e3:,.2f}",
        module.bound or "",
        "" if module.share_of_peak is None else f"{module.share_of_peak:.0%}",
    )
    return [plain(cell) for cell in cells]

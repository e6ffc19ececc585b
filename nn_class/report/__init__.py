"""The HTML page that ``nn-class report`` writes. Requires the `plot` extra."""

from dataclasses import dataclass

import numpy as np

from nn_class.arrays import Floats
from nn_class.evaluation.input_range import get_input_name
from nn_class.evaluation.metrics import Metrics, format_percentage
from nn_class.evaluation.report_statistics import ReportStatistics, RowPrediction, SubsetStatistics
from nn_class.network import Network
from nn_class.report import figures, markup
from nn_class.report.markup import Html, make_section, make_table, make_tag

_MAX_MATRIX_CLASSES = 60  # with more classes, the most frequent confusions are listed instead
_MAX_LISTED_CONFUSIONS = 30
_MAX_INPUTS_PER_CLASS, _MAX_INPUTS_PER_ROW = 5, 60


@dataclass(frozen=True)
class ReportData:
    """The content of a report."""

    input_file: str
    weights_file: str
    table_file: str
    sampled_file: str  # the table from which `importance` was estimated
    network: Network
    class_names: tuple[str, ...]
    input_names: tuple[str, ...]  # empty if the inputs are unnamed
    costs: list[tuple[int, float]]  # (iteration, cost)
    statistics: ReportStatistics
    importance: Floats  # see estimate_input_importance
    notes: list[str]  # shown at the top of the page


def render_page(report: ReportData) -> str:
    """Render a report.

    Args:
        report: The content. Its names and paths are escaped.

    Returns:
        A self-contained HTML document, with the figures embedded.
    """
    network, statistics = report.network, report.statistics
    title = f"nn-class report on {report.input_file}"
    subtitle = (
        f"The {'-'.join(map(str, network.sizes))} {network.activation.name.lower()} network in "
        f"{report.weights_file}, on the rows of {report.table_file}"
    )
    elements = [make_tag("h1", title), make_tag("p", subtitle), _render_summary(statistics)]
    elements += [make_tag("p.note", note) for note in report.notes + _collect_warnings(report)]
    curves = [_render_costs(report.costs)] if report.costs else []
    tables = []
    if statistics.labelled is not None:
        curves.append(_render_calibration(statistics.labelled.calibration_bins, report.class_names))
        tables.append(_render_confusion(statistics.labelled.metrics, report.class_names))
    if statistics.unlabelled is not None:
        tables.append(_render_class_counts(statistics.unlabelled.metrics, report.class_names))
    elements += [make_tag("div.pair", *curves), *tables, _render_importance(report)]
    elements += [_render_worst_rows(subset, report) for subset in statistics.subsets]
    return markup.make_document(title, *elements)


def _render_summary(statistics: ReportStatistics) -> Html:
    values = {"rows": f"{statistics.row_count:,}"}
    if statistics.labelled is not None:
        metrics = statistics.labelled.metrics
        values["accuracy (0.5 rule)"] = f"{metrics.accuracy:.3%}"
        values["rows misclassified"] = f"{metrics.error_count:,}"
        values["mean cross-entropy"] = f"{metrics.loss_sum / metrics.row_count:.4g}"
    undecided_count = sum(subset.metrics.confusion[:, -1].sum() for subset in statistics.subsets)
    values["rows undecided"] = f"{undecided_count:,}"
    cards = (make_tag("div.figure", make_tag("b", value), name) for name, value in values.items())
    return make_tag("div.figures", *cards)


def _collect_warnings(report: ReportData) -> list[str]:
    metrics, *other_metrics = (subset.metrics for subset in report.statistics.subsets)
    warnings = []
    if report.statistics.labelled is None:
        warnings.append("The rows have no labels, so there is no confusion matrix or calibration.")
    elif other_metrics:
        warnings.append(
            f"{other_metrics[0].row_count:,} rows have labels that are all 0. They count as "
            "unlabelled here, and as misclassified in a test job's L1 accuracy."
        )
    if warning := sum(other_metrics, metrics).format_range_warning(report.input_names):
        warnings.append(warning)
    return warnings


def _render_costs(costs: list[tuple[int, float]]) -> Html:
    caption = (
        f"The mean cross-entropy on the training rows was {costs[-1][1]:.4g} after iteration "
        f"{costs[-1][0]}. A much higher value on new rows indicates overfitting or different data."
    )
    image = markup.make_image(figures.render_cost_figure(costs), "The cost against the iteration")
    return make_section("Cost curve", caption, image)


def _render_calibration(bins: Floats, class_names: tuple[str, ...]) -> Html:
    legend = [make_tag("span.key", "● all classes, with 95% bounds")]
    if figures.has_class_lines(bins):
        legend += [
            make_tag("span.key", make_tag("b", "━ ", style=f"color: {colour}"), name)
            for name, colour, row_counts in zip(class_names, figures.COLOURS, bins[0], strict=False)
            if row_counts.max() >= figures.MIN_ROWS_PER_BIN
        ]
    caption = "The observed frequency of each class. Calibrated probabilities lie on the diagonal."
    svg = figures.render_calibration_figure(bins)
    image = markup.make_image(svg, "Frequency against predicted probability")
    return make_section("Calibration", caption, image, make_tag("div", *legend))


def _render_matrix_cell(count: int, total: int, is_diagonal: bool) -> Html:
    if not count:
        return make_tag("td.dim", 0)
    colour = "0 114 178" if is_diagonal else "213 94 0"
    opacity = 0.06 + 0.44 * (count / total) ** 0.5
    return make_tag("td", f"{count:,}", style=f"background: rgb({colour} / {opacity:.2f})")


def _render_confusion(metrics: Metrics, class_names: tuple[str, ...]) -> Html:
    matrix, class_scores = metrics.confusion, metrics.format_class_scores(class_names)
    column_names = [*class_names, "undecided"]
    has_matrix = len(class_names) <= _MAX_MATRIX_CLASSES
    rows = []
    for i, (name, *scores) in enumerate(class_scores):
        counts = enumerate(matrix[i] if has_matrix else ())
        cells = (_render_matrix_cell(count, matrix[i].sum(), i == j) for j, count in counts)
        rows.append([make_tag("th.left", name), *cells, *scores])
    header = ["true \\ predicted", *column_names] if has_matrix else ["class"]
    tables = [make_table([*header, "precision", "recall"], rows)]
    if not has_matrix:
        pairs = [(i, j) for i, j in np.argwhere(matrix) if i != j]
        pairs = sorted(pairs, key=lambda pair: -matrix[pair])[:_MAX_LISTED_CONFUSIONS]
        rows = [[class_scores[i][0], column_names[j], f"{matrix[i, j]:,}"] for i, j in pairs]
        tables.insert(0, make_table(["true", "predicted", "rows"], rows))
    caption = (
        "A row is undecided unless exactly one output is above 0.5. Precision is the fraction of a "
        "class's predictions that are correct, and recall the fraction of its rows that are found."
    )
    return make_section("Confusion matrix", caption, *tables)


def _render_class_counts(metrics: Metrics, class_names: tuple[str, ...]) -> Html:
    rows = [
        [name, f"{count:,}", format_percentage(count, metrics.row_count)]
        for name, count in metrics.count_predictions(class_names)
    ]
    caption = f"The predicted classes of these {metrics.row_count:,} rows."
    table = make_table(["class", "rows", "fraction"], rows)
    return make_section("Rows without labels", caption, table)


def _render_importance(report: ReportData) -> Html:
    def render_bar(index: int, value: float, maximum: float) -> Html:
        name_tag = make_tag("span", get_input_name(report.input_names, index))
        value_tag = make_tag("span", f"{value:.1%}" if value >= 0.001 else f"{value:.3%}")
        style = f"background: linear-gradient(90deg, #a6cee4 {value / maximum:.1%}, #f3f5f7 0)"
        return make_tag("div.bar", name_tag, value_tag, style=style)

    cards, placeholder = [], make_tag("p", "No sampled row is assigned to this class.")
    for name, values in zip(report.class_names, report.importance, strict=True):
        indices = np.argsort(-values, kind="stable")[:_MAX_INPUTS_PER_CLASS]
        maximum = values.max() or 1
        bars = [render_bar(i, values[i], maximum) for i in indices if not np.isnan(values[i])]
        cards.append(make_tag("div", make_tag("h3", name), *bars or [placeholder]))
    caption = (
        "The fraction of a class's probability that each input accounts for. The inputs are "
        f"permuted one at a time in a class-balanced sample of {report.sampled_file}. "
        "Redundant inputs share their importance."
    )
    return make_section("Inputs that matter", caption, make_tag("div.classes", *cards))


def _render_worst_rows(subset: SubsetStatistics, report: ReportData) -> Html:
    input_count = min(report.network.n_inputs, _MAX_INPUTS_PER_ROW)

    def render_outputs(row: RowPrediction, indices: list[int]) -> Html:
        text = ", ".join(f"{report.class_names[i]} ({row.outputs[i]:.3g})" for i in indices)
        return make_tag("td.left", text or "none")

    def render_row(row: RowPrediction) -> list[object]:
        ranking = np.argsort(-row.outputs, kind="stable").tolist()
        input_cells = (make_tag("td.dim", f"{value:.5g}") for value in row.inputs[:input_count])
        if row.labels is None:
            return [row.row_number, render_outputs(row, ranking[:3]), *input_cells]
        predicted_classes = [i for i in ranking if row.outputs[i] > 0.5] or ranking[:1]
        true_classes = np.flatnonzero(row.labels).tolist()
        class_cells = render_outputs(row, true_classes), render_outputs(row, predicted_classes)
        return [row.row_number, *class_cells, f"{row.severity:.3g}", *input_cells]

    title, header = "Least certain rows", ["row", make_tag("th.left", "predicted (output)")]
    caption = "Rows are numbered from 1 without headers and comments, as in a test output."
    if subset is report.statistics.labelled:
        title, caption = "Worst rows", f"The highest losses; check their labels first. {caption}"
        header = ["row", make_tag("th.left", "true (output)"), header[1], "loss"]
    input_names = (get_input_name(report.input_names, index) for index in range(input_count))
    header += [make_tag("td.dim", name) for name in input_names]
    return make_section(title, caption, make_table(header, map(render_row, subset.worst_rows)))

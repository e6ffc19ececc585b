"""Validate an input file's settings against each other and against the files that they name."""

from dataclasses import dataclass

from nn_class.activations import Activation
from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import validate_outputs
from nn_class.formats.input_file import RUN_TEST, RUN_TRAIN, JobConfig
from nn_class.formats.names import get_names_or_numbers
from nn_class.formats.sidecar import CLASSES_SUFFIX, Sidecar, add_sidecar_paths, find_sidecar
from nn_class.formats.table import TableFile, has_labels, open_table
from nn_class.formats.weights import read_weights, validate_layout
from nn_class.logger import Logger
from nn_class.network import Network
from nn_class.validation import CPP_MAX_NODES, validate_integer, validate_layer_sizes
from nn_class.workflows.metadata import apply_class_names, reconcile_metadata

CPP_LAYER_NOTE = f"Note: the C++ tools cannot load a layer of more than {CPP_MAX_NODES} nodes"


@dataclass(frozen=True)
class Job:
    """A validated training or test job."""

    config: JobConfig
    layer_sizes: tuple[int, ...]
    activation: Activation
    loaded_network: Network | None  # from 'weights input'; None when training from scratch
    table: TableFile  # the training or test table
    is_labelled: bool
    metadata: Sidecar  # of the network's inputs and outputs

    @property
    def class_names(self) -> tuple[str, ...]:
        return get_names_or_numbers(self.metadata.class_names, self.layer_sizes[-1])


def prepare_job(config: JobConfig, logger: Logger) -> Job:
    """Validate a job as far as possible without reading all rows or writing any file.

    Args:
        config: The parsed input file.
        logger: Receives notes and warnings about sidecars and class names.

    Returns:
        The job, with its table opened and its weights loaded.

    Raises:
        UserError: If a setting is missing or invalid, or contradicts a file.
    """
    is_training = config.run_option != RUN_TEST
    keyword = "train input" if is_training else "test input"
    table_path = config.train_input if is_training else config.test_input
    if table_path is None:
        suffix = "" if "run option" in config.keyword_lines else " (the default)"
        message = f"run option {config.run_option}{suffix} needs a '{keyword}' line"
        hint = "Add the line. Run option 1 trains, -1 resumes training, and 0 tests."
        raise config.make_error("run option", message, hint)
    if config.run_option == RUN_TRAIN:
        network, sizes = None, _get_layer_sizes(config)
        activation = Activation.SOFTMAX if config.activation is None else config.activation
    else:
        network = load_network(config, config.weights_input)
        sizes, activation = network.sizes, network.activation
    if is_training:
        _validate_training_config(config, activation, sizes[-1])
    metadata = find_sidecar(config.weights_input, logger.warning, network) if network else Sidecar()
    metadata = apply_class_names(config, metadata, sizes[-1], logger)
    table = open_table(table_path)
    is_labelled = has_labels(table, sizes[0], sizes[-1], is_required=is_training)
    metadata, table = reconcile_metadata(metadata, table, sizes, logger)
    _validate_output_paths(config)
    return Job(config, sizes, activation, network, table, is_labelled, metadata)


def load_network(config: JobConfig, path: StrPath) -> Network:
    """Read the weights file `path`, and raise `UserError` if its network contradicts `config`."""
    network = read_weights(path)
    hidden_sizes = network.sizes[1:-1]
    comparisons = [
        ("hidden layers", config.hidden_layers, len(hidden_sizes)),
        ("input", config.input, network.n_inputs),
        ("hidden nodes", _get_hidden_sizes(config), hidden_sizes),
        ("output", config.output, network.n_outputs),
        ("activation", config.activation, network.activation),
    ]
    if all(expected in (None, actual) for _, expected, actual in comparisons):
        return network
    lines = [f"the network does not match {config.path}", f"{'':19}input file      weights file"]
    for keyword, expected, actual in comparisons:
        line = f"    {keyword:<15}{_format_setting(expected):<15} {_format_setting(actual):<15}"
        lines.append(line.rstrip() if expected in (None, actual) else f"{line} <- differs")
    raise UserError("\n".join(lines), "Fix the input file, or use other weights.", path)


def _format_setting(value: object) -> str:
    if isinstance(value, Activation):
        return f"{value.value} ({value.name.lower()})"
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "none"
    return "not given" if value is None else str(value)


def _get_hidden_sizes(config: JobConfig) -> tuple[int, ...] | None:
    """Return the first 'hidden layers' values of 'hidden nodes', as the C++ tool does."""
    return None if config.hidden_nodes is None else config.hidden_nodes[: config.hidden_layers]


def _get_layer_sizes(config: JobConfig) -> tuple[int, ...]:
    if config.input is None or config.output is None:
        keyword = "input" if config.input is None else "output"
        message = f"a new network requires an '{keyword}' line"
        raise config.make_error(keyword, message, "Add the line.")
    if config.hidden_nodes is None and config.hidden_layers is None:
        message = "a new network requires 'hidden layers' and 'hidden nodes'"
        raise config.make_error("hidden layers", message, "Add both lines.")
    sizes = _get_hidden_sizes(config) or ()
    if len(sizes) < (layer_count := config.hidden_layers or 0):
        keyword = "hidden nodes" if sizes else "hidden layers"
        message = f"'hidden layers' is {layer_count}, but 'hidden nodes' gives {len(sizes)}"
        raise config.make_error(keyword, message, "Give one node count for each hidden layer.")
    sizes = (config.input, *sizes, config.output)
    with config.locate_errors("hidden nodes"):
        validate_layer_sizes(sizes)
    return sizes


def _validate_training_config(config: JobConfig, activation: Activation, output_count: int) -> None:
    for keyword in ("iterations", "optimizer max", "save frequency"):
        with config.locate_errors(keyword):
            validate_integer(f"'{keyword}'", getattr(config, keyword.replace(" ", "_")), 1)
    if output_count == 1 and activation is Activation.SOFTMAX:
        message = "the softmax of a single output is always 1"
        raise config.make_error("output", message, "Set 'activation  0' (sigmoid).")
    with config.locate_errors("weights format"):
        validate_layout(activation, config.weights_format == "manual")


def get_named_files(config: JobConfig) -> dict[str, StrPath | None]:
    """Return the input and training files that `config` names, by role."""
    return {
        "input file": config.path,
        "train input": config.train_input,
        "test input": config.test_input,
        "weights input": config.weights_input,
        "weights output": config.weights_output,
        "cost output": config.cost_output,
    }


def _validate_output_paths(config: JobConfig) -> None:
    paths = get_named_files(config)
    if config.run_option == RUN_TEST:
        outputs = {"test output": config.test_output, "test error": config.test_error}
        validate_outputs(outputs, add_sidecar_paths(paths))
        return
    # 'weights input' is the only input that 'weights output' may overwrite.
    del paths["cost output"], paths["weights output"], paths["weights input"]
    weights_output = {"weights output": config.weights_output}
    validate_outputs(add_sidecar_paths(weights_output, (CLASSES_SUFFIX,)), paths)
    paths |= {"weights input": config.weights_input} | weights_output
    validate_outputs({"cost output": config.cost_output}, add_sidecar_paths(paths))

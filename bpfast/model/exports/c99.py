"""One C99 file that needs only `math.h`."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from bpfast.arrays.targets import TargetEncoder
from bpfast.ensemble import Ensemble
from bpfast.model.exports.folding import fold_scalings
from bpfast.network import Activation, Network, Output
from bpfast.preprocessing.preprocessor import Preprocessor

C_KEYWORDS = (
    "main auto break case char const continue default do double else enum extern float for goto if "
    "inline int long register restrict return short signed sizeof static struct switch typedef "
    "union unsigned void volatile while alignas alignof asm bool constexpr false nullptr true "
    "static_assert thread_local typeof typeof_unqual linux unix"
)
# The functions of math.h in ISO C, POSIX and glibc. Each also exists with a suffix such as f or l.
MATH_FUNCTIONS = (
    r"a?(sin|cos|tan)(h|pi)?|atan2(pi)?|exp(2|10)?(m1)?|log(10|2)?(p1)?|log1p|[il]?logb|pow[nr]?"
    r"|r?sqrt|cbrt|hypot|erfc?|[lt]?gamma|ceil|floor|l{0,2}r(ound|int)|roundeven|trunc|nearbyint"
    r"|f(abs|mod|dim|max|min|ma|add|sub|mul|div|sqrt)|(fr|ld)exp|modf|rem(ainder|quo)|drem|nan"
    r"|copysign|next(after|toward|up|down)|scalb(l?n)?|significand|finite|sincos|[jy][01n]"
    r"|is(nan|inf|finite|normal|subnormal|zero|unordered|signaling)|is(less|greater)\w*"
    r"|signbit|signgam|fpclassify|math_errhandling|float_t|double_t|compoundn|rootn|canonicalize"
)
# Standard functions that a compiler knows as built-ins, or that the caller's program may link to.
LIBRARY_FUNCTIONS = (
    r"abort|l{0,2}abs|(c|m|re)alloc|alloca|free|exit|\w*(printf|scanf)|f?put(s|c|char)|f(read|write)"
    r"|(str|mem)[a-z]{3,6}|(is|to)w?(al(num|pha)|ascii|blank|cntrl|x?digit|graph|lower|upper|print"
    r"|punct|space)|r?index|bcopy|bzero|ffs|fork|exec\w{1,2}|c(abs|arg|real|imag|proj)|conj|gettext"
    r"|time|clock|rand|random|read|write|open|close|signal|system|qsort|remove|rename|select"
)
OWN_NAMES = r"apply_layer|activate|theta\d+|fill|sentinel\d+|source|low|high|shift|factor"
RESERVED_NAME_PATTERN = re.compile(
    rf"[\d_].*|{'|'.join(C_KEYWORDS.split())}|c?({MATH_FUNCTIONS})([fl]|f\d+x?)?(_r)?"
    rf"|{LIBRARY_FUNCTIONS}|{OWN_NAMES}|NAN|INFINITY|MAXFLOAT|(HUGE|FP|M|MATH)_\w+"
)
ACTIVATION_EXPRESSIONS = {
    Activation.SIGMOID: "1 / (1 + exp(-z))",
    Activation.TANH: "tanh(z)",
    Activation.RELU: "z < 0 ? 0 : z",
    Activation.IDENTITY: "z",
}
OUTPUT_EXPRESSIONS = {Output.SIGMOID: "1 / (1 + exp(-y[k]))", Output.EXP: "exp(y[k])"}
LAYER_FUNCTION = """\
/* Each unit has a row of theta: its bias, then a weight for each input. */
static void apply_layer(const double *theta, int units, int inputs, const double *a, double *z)
{
    for (int j = 0; j < units; j++) {
        z[j] = *theta++;
        for (int i = 0; i < inputs; i++) z[j] += *theta++ * a[i];
    }
}
"""


def make_function_name(stem: str) -> str:
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return f"model_{name}" if RESERVED_NAME_PATTERN.fullmatch(name) else name


def render_model(preprocessor: Preprocessor, ensemble: Ensemble, name: str) -> bytes:
    (network, thetas), targets = ensemble.terms, preprocessor.targets
    network = Network(network.sizes, network.activation, ensemble.member.output_activation)
    members = [fold_scalings(network, theta, target_scaling=targets.scaling) for theta in thetas]
    arrays, input_lines = _render_inputs(preprocessor)
    for number, layers in enumerate(zip(*members, strict=True), 1):
        arrays[f"theta{number}"] = np.array(layers)
    sections = [_render_comment(preprocessor), "#include <math.h>\n"]
    sections += [*map(_render_array, arrays, arrays.values()), LAYER_FUNCTION]
    if len(network.sizes) > 2:
        expression = ACTIVATION_EXPRESSIONS[network.activation]
        sections.append(f"static double activate(double z) {{ return {expression}; }}\n")
    lines = [
        *input_lines,
        *_render_layers(network, len(thetas)),
        *_render_outputs(network, targets),
    ]
    body = textwrap.indent("\n".join(lines), "    ")
    sections.append(
        f"void {make_function_name(name)}(const double *x, double *y)\n{{\n{body}\n}}\n"
    )
    return "\n".join(sections).encode()


def _render_comment(preprocessor: Preprocessor) -> str:
    def list_entries(array: str, names: list) -> Iterator[str]:
        for index, name in enumerate(names):  # Neither */ nor a trigraph may reach the compiler.
            quoted = json.dumps(str(name)).replace("*", r"\u002a").replace("?", r"\u003f")
            yield f"   {array}[{index}]  {quoted}"

    nan_effect = "is imputed as in training" if preprocessor.schema else "gives NaN"
    quantity = "value" if preprocessor.targets.is_regression else "probability"
    lines = [
        "/* A neural network, written by bpfast.",
        f"It takes these inputs, in their own units. A NaN {nan_effect}.",
        *list_entries("x", preprocessor.feature_names),
        f"It writes the {quantity} of:",
        *list_entries("y", preprocessor.output_labels),
    ]
    return "\n * ".join(lines) + "\n */\n"


def _render_array(name: str, values: np.ndarray) -> str:
    c_type = "double" if values.dtype.kind == "f" else "int"
    text = ", ".join(map(repr, values.ravel().tolist())).replace("inf", "INFINITY")
    rows = textwrap.fill(text.replace("nan", "NAN"), 96, break_on_hyphens=False)
    return (
        f"static const {c_type} {name}[{values.size}] = {{\n{textwrap.indent(rows, '    ')}\n}};\n"
    )


def _render_inputs(preprocessor: Preprocessor) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the constant arrays that the preprocessing needs, and the lines that compute `a1`."""
    arrays, index = {}, "i"
    if preprocessor.feature_indices is not None:
        arrays["source"], index = preprocessor.feature_indices, "source[i]"
    lines = [f"double value = x[{index}];"]
    if (schema := preprocessor.schema) is not None:
        sentinels = {f"sentinel{n}": row for n, row in enumerate(schema.sentinel_rows, 1)}
        arrays |= sentinels | {"fill": schema.fill_values}
        tests = " || ".join(["isnan(value)", *(f"value == {name}[{index}]" for name in sentinels)])
        lines.append(f"if ({tests}) value = fill[{index}];")
    if preprocessor.bounds is not None:
        arrays["low"], arrays["high"] = preprocessor.bounds
        lines.append("value = value < low[i] ? low[i] : value > high[i] ? high[i] : value;")
    if preprocessor.scaling is not None:
        arrays["shift"], arrays["factor"] = preprocessor.scaling
        lines.append("value = (value - shift[i]) * factor[i];")
    count, loop_body = (
        preprocessor.input_count,
        (f"    {line}" for line in [*lines, "a1[i] = value;"]),
    )
    return arrays, [
        f"double a1[{count}];",
        f"for (int i = 0; i < {count}; i++) {{",
        *loop_body,
        "}",
    ]


def _render_layers(network: Network, member_count: int) -> Iterator[str]:
    sizes, last = network.sizes, len(network.sizes)
    yield f"for (int k = 0; k < {sizes[-1]}; k++) y[k] = 0;"
    yield f"for (int member = 0; member < {member_count}; member++) {{"
    for n, (inputs, units) in enumerate(pairwise(sizes), 2):
        theta = f"theta{n - 1} + member * {units * (inputs + 1)}"
        yield f"    double a{n}[{units}];"
        yield f"    apply_layer({theta}, {units}, {inputs}, a{n - 1}, a{n});"
        if n < last:
            yield f"    for (int j = 0; j < {units}; j++) a{n}[j] = activate(a{n}[j]);"
    yield f"    for (int k = 0; k < {sizes[-1]}; k++) y[k] += a{last}[k] / {member_count};"
    yield "}"


def _render_outputs(network: Network, targets: TargetEncoder) -> Iterator[str]:
    output, loop = network.output_activation, f"for (int k = 0; k < {targets.output_count}; k++)"
    if output is Output.SOFTMAX or targets.is_single_label:
        if output is Output.SIGMOID:  # The probabilities are the softmax of log(sigmoid(z)).
            yield f"{loop} y[k] = (y[k] > 0 ? 0 : y[k]) - log1p(exp(-fabs(y[k])));"
        yield "double top = y[0], total = 0;"
        yield f"{loop} top = fmax(top, y[k]);"
        yield f"{loop} total += y[k] = exp(y[k] - top);"
        yield f"{loop} y[k] /= total;"
    elif output in OUTPUT_EXPRESSIONS:
        yield f"{loop} y[k] = {OUTPUT_EXPRESSIONS[output]};"

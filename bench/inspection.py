"""Per-example gradients, explanations and label-noise detection."""

import time
import warnings

import numpy as np

import bpfast
from bench import gradients
from bench.cases import EX4, SHARED_DIRECTORY, load_images
from bench.harness import WorkerPool, print_times

# For each class index, a visually similar class.
SIMILAR_CLASSES = {
    "digits": [6, 7, 7, 8, 9, 3, 5, 1, 3, 4],
    "fashion": [6, 3, 4, 1, 2, 7, 0, 9, 6, 7],
}
LABEL_NOISE_RATE = 0.05
QUERY_COUNT = 30
REMOVED_COUNT = 50  # The default `count` of `explain`.


def _create_untrained_model(X, y):
    """Return a model with the same weights as `EX4.create_peer_layers()`."""
    model = bpfast.train(X, y, lam=1, iters=1)
    model.theta = model.network.random_weights(0)
    return model


def _prepare_bpfast_norms():
    X, y = bpfast.load_digits()
    model = _create_untrained_model(X, y)
    return lambda: bpfast.per_example(model, X, y).gradient_norms


def _prepare_torch_norms():
    import torch
    from torch.nn.functional import binary_cross_entropy_with_logits

    X, Y = map(torch.from_numpy, EX4.create_data())
    parameters = [torch.tensor(array) for layer in EX4.create_peer_layers() for array in layer]

    def compute_loss(parameters, x, y):
        W1, b1, W2, b2 = parameters
        z = torch.sigmoid(x @ W1 + b1) @ W2 + b2
        return binary_cross_entropy_with_logits(z, y, reduction="sum")

    def compute_gradient_norm(x, y):
        parameter_gradients = torch.func.grad(compute_loss)(parameters, x, y)
        norms = [torch.linalg.vector_norm(gradient) for gradient in parameter_gradients]
        return torch.stack(norms).norm()

    # Chunks fit in the CPU cache, so they are faster than one batch.
    compute_gradient_norms = torch.func.vmap(compute_gradient_norm, chunk_size=200)
    return lambda: compute_gradient_norms(X, Y).numpy()


def _prepare_explain():
    X, y = bpfast.load_digits()
    model = _create_untrained_model(X, y)
    return lambda: bpfast.explain(model, X[1], X, y).output


def benchmark_per_example():
    """All per-example gradient norms of ex4, and one `explain` query."""
    norms_job = _prepare_bpfast_norms, ()
    gradient_job = gradients.prepare_bpfast, (EX4,)
    with WorkerPool() as pool:
        jobs = {"bpfast": norms_job, "vmap(grad)": (_prepare_torch_norms, ())}
        print_times("norms", pool.time_jobs(jobs, tolerance=1e-9))
        print_times("norms", pool.time_jobs({"bpfast": norms_job, "one gradient": gradient_job}))
        times = pool.time_jobs({"bpfast": (_prepare_explain, ()), "one gradient": gradient_job})
        print_times("explain", times, f"{times['bpfast'] / times['one gradient']:.1f} gradients")


def _compute_logit(model, x, label):
    probability = model.outputs(x[None])[0, label]
    return np.log(probability / (1 - probability))


def benchmark_removal():
    """The decrease in a held-out digit's logit after retraining without 50 training examples."""
    X, y = bpfast.load_digits()
    indices = np.random.default_rng(7).permutation(len(y))
    queries = X[indices[:QUERY_COUNT]]
    X, y = X[indices[QUERY_COUNT:]], y[indices[QUERY_COUNT:]]

    def train_without(removed):
        return bpfast.train(np.delete(X, removed, 0), np.delete(y, removed), lam=1, iters=300)

    model = train_without([])
    supporter_decreases, neighbour_decreases = [], []
    for x in queries:
        explanation = bpfast.explain(model, x, X, y)
        label = explanation.prediction
        squared_distances = np.where(y == label, np.square(X - x).sum(axis=1), np.inf)
        neighbours = np.argsort(squared_distances)[:REMOVED_COUNT]
        logit = _compute_logit(model, x, label)
        supporter_decreases.append(
            logit - _compute_logit(train_without(explanation.supporters), x, label)
        )
        neighbour_decreases.append(logit - _compute_logit(train_without(neighbours), x, label))
    larger_count = np.greater(supporter_decreases, neighbour_decreases).sum()
    print(
        f"mean logit decrease: supporters {np.mean(supporter_decreases):.2f}, "
        f"nearest neighbours {np.mean(neighbour_decreases):.2f}; "
        f"larger for supporters in {larger_count} of {QUERY_COUNT} queries"
    )


def _load_scaled_table(file_name):
    from sklearn.preprocessing import scale

    X, y = bpfast.read(SHARED_DIRECTORY / "files" / file_name)
    _, class_indices = np.unique(y, return_inverse=True)
    return scale(X), class_indices


def _iterate_audit_datasets():
    """Yield `(name, X, y, similar_classes)`. The last is None for uniform label noise."""
    from sklearn import datasets

    for name in "digits", "fashion":
        yield name, *load_images(name), None
    yield "letter", *_load_scaled_table("letter-recognition.data"), None
    yield "vowel", *_load_scaled_table("vowel.arff"), None
    X, y = datasets.load_digits(return_X_y=True)
    yield "8x8 digits", X / 16, y, None
    for name in "digits", "fashion":
        X, y = load_images(name)
        yield f"{name}, similar class", X[:20_000], y[:20_000], np.array(SIMILAR_CLASSES[name])


def _add_label_noise(y_true, similar_classes, seed):
    """Return the noisy labels, and a mask of those that were changed."""
    rng = np.random.default_rng(seed)
    is_mislabelled = rng.random(len(y_true)) < LABEL_NOISE_RATE
    if similar_classes is None:
        class_count = y_true.max() + 1
        replacements = (y_true + rng.integers(1, class_count, len(y_true))) % class_count
    else:
        replacements = similar_classes[y_true]
    return np.where(is_mislabelled, replacements, y_true), is_mislabelled


def _compare_audits(X, y, is_mislabelled):
    """Return both average precisions, both times, and the estimated over the true error count."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.metrics import average_precision_score
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.neural_network import MLPClassifier

    start_time = time.perf_counter()
    audit = bpfast.audit(X, y, task="classify")
    seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    classifier = MLPClassifier(early_stopping=True, random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(classifier, X, y, cv=folds, method="predict_proba")
    peer_seconds = time.perf_counter() - start_time

    precision = average_precision_score(is_mislabelled, audit.scores)
    peer_precisions = []
    for method in "self_confidence", "normalized_margin":
        quality_scores = get_label_quality_scores(y, probabilities, method=method)
        peer_precisions.append(average_precision_score(is_mislabelled, -quality_scores))
    count_ratio = audit.estimated_wrong / is_mislabelled.sum()
    return precision, max(peer_precisions), seconds, peer_seconds, count_ratio


def benchmark_audit():
    """Average precision at finding 5% corrupted labels, against cleanlab's best method."""
    warnings.simplefilter("ignore")
    for name, X, y_true, similar_classes in _iterate_audit_datasets():
        bpfast.audit(X[::50], y_true[::50], task="classify")  # Compile before timing.
        seeds = (100, 101, 102) if len(X) < 50_000 else (100,)
        results = []
        for seed in seeds:
            y, is_mislabelled = _add_label_noise(y_true, similar_classes, seed)
            results.append(_compare_audits(X, y, is_mislabelled))
        precision, peer_precision, seconds, peer_seconds, count_ratio = np.mean(results, axis=0)
        print(
            f"{name:<22} bpfast {precision:.3f} in {seconds:.2f} s; "
            f"peer {peer_precision:.3f} in {peer_seconds:.2f} s; "
            f"1 - precision relative to the peer's {(1 - precision) / (1 - peer_precision):.2f}; "
            f"estimated / true error count {count_ratio:.2f}",
            flush=True,
        )

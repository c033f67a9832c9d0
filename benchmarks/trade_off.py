"""The atlas's clean accuracy against its proved accuracy, as the training radius varies."""

import time
from pathlib import Path

import cyclopts
from matplotlib.figure import Figure

import anasyn
from anasyn.report.plots import save_figure
from benchmarks.common import print_machine, print_row

RADII = (0.5, 1.0, 1.5, 1.58)


def main(updates: int = 400, out: Path = Path("docs/pictures/trade-off.png")) -> None:
    """Also compares the two starts, clusters and decoders, before and after training."""
    print_machine()
    train, test, _ = anasyn.load_data("mnist")

    def measure(config: anasyn.Atlas) -> tuple[float, float]:
        started = time.perf_counter()
        model = anasyn.fit(train.images, train.labels, config)
        taken = time.perf_counter() - started
        right = model.predict(test.images) == test.labels
        radii = right * model.certify(test.images)
        shares = [100 * share.mean() for share in (right, *(radii > radius for radius in RADII))]
        trained_for = model.config.radius if config.updates else "untrained"
        print_row(
            config.start or "clusters", trained_for, f"{taken:.0f}", *(f"{s:.2f}" for s in shares)
        )
        return shares[0], shares[1 + RADII.index(1.5)]

    print_row(
        "start", "radius", "seconds", "clean (%)", *(f"proved at {r}" for r in RADII), header=True
    )
    curve = {r: measure(anasyn.Atlas(radius=r, updates=updates)) for r in (0, 0.5, 1, 1.6)}
    measure(anasyn.Atlas(updates=0))
    for count in (0, updates):
        measure(anasyn.Atlas(start="mnist-eabs", updates=count))

    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve.values(), strict=True), "o-")
    for radius, point in curve.items():
        axes.annotate(f"radius {radius}", point, (5, 5), textcoords="offset points", fontsize=8)
    axes.set(xlabel="clean accuracy (%)", ylabel="proved accuracy at L2 1.5 (%)")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    save_figure(figure, out)


if __name__ == "__main__":
    cyclopts.run(main)

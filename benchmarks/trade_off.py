"""The atlas's clean accuracy against its proved accuracy, as the training radius varies."""

import cyclopts
from matplotlib.figure import Figure

import anasyn
from anasyn.report.figures import save_figure
from benchmarks.common import PICTURES, budget, load_data, trained
from benchmarks.proofs import RADII
from benchmarks.tables import Table, percent


def main(updates: int = 400) -> None:
    """Also compares the two starts, clusters and decoders, before and after training."""
    train, test, _ = load_data("mnist")
    table = Table(
        "trade-off", "start", "`--radius`", "clean", *(f"proved at {r}" for r in RADII), keys=2
    )

    def measure(config: anasyn.Atlas) -> tuple[float, float]:
        model, _ = trained(train, config)
        right = model.predict(test.images) == test.labels
        radii = right * model.certify(test.images)
        shares = [share.mean() for share in (right, *(radii > radius for radius in RADII))]
        trained_for = model.config.radius if config.updates else "untrained"
        table.add(
            f"`{config.start}`" if config.start else "clusters",
            trained_for,
            *(percent(share, digits=2) for share in shares),
            sample=f"{len(test):,} test images",
            budget=budget(model),
        )
        return 100 * shares[0], 100 * shares[1 + RADII.index(1.5)]

    measure(anasyn.Atlas(updates=0))
    curve = {
        r: measure(anasyn.Atlas(lens="subspace", radius=r, updates=updates))
        for r in (0, 0.5, 1, 1.6)
    }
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
    save_figure(figure, PICTURES / "trade-off.png")


if __name__ == "__main__":
    cyclopts.run(main)

"""Make up the shops' days. Run it to write train.csv and test.csv beside this file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

DAYS, SHOPS = 1000, 4
rng = np.random.default_rng(0)
shop, weekend = rng.integers(0, SHOPS, DAYS), rng.random(DAYS) < 2 / 7
temperature, hours = rng.normal(15, 7, DAYS).round(1), rng.choice([4, 8, 12], DAYS)
appeal = 0.2 * shop + 0.4 * weekend + (0.05 - 0.03 * shop) * (temperature - 15)

share = 1 / (1 + np.exp(1 - appeal))
mix = rng.gamma(8 * np.exp(np.outer(appeal, [0.5, 0, -0.5])))
cash, card, _ = (mix / mix.sum(axis=1, keepdims=True)).round(4).T
days = pa.table(
    {
        "shop": np.array(["north", "east", "south", "west"])[shop],
        "day": np.where(weekend, "weekend", "weekday"),
        "temperature": temperature,
        "hours": hours,
        "orders": rng.poisson(3 * hours * np.exp(appeal)),
        "basket": rng.gamma(12, 2 * np.exp(appeal)).round(2),
        "wait": np.ceil(rng.exponential(500 * np.exp(-appeal))) / 100,
        "sold": rng.beta(30 * share, 30 * (1 - share)).round(4),
        "cash": cash,
        "card": card,
        "voucher": (1 - cash - card).round(4),
    }
)
options = pyarrow.csv.WriteOptions(quoting_style="none")
for name, rows in ("train", days[:800]), ("test", days[800:]):
    pyarrow.csv.write_csv(rows, Path(__file__).with_name(f"{name}.csv"), options)

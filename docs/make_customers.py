"""Makes up the two tables of the tutorial. No real person is in them."""

import csv
from pathlib import Path

import numpy as np

random, count = np.random.default_rng(7), 1500
months, calls = random.integers(1, 72, count), random.poisson(1.6, count)
contract = random.choice(["monthly", "one year", "two years"], count, p=[0.55, 0.25, 0.2])
bill, age = random.uniform(20, 110, count).round(2), random.integers(18, 80, count)
risk = -4.5 + 3 * (contract == "monthly") + 2.5 * (months < 12) + 4 * (calls > 3)
churn = np.where(
    risk + np.maximum(bill - 70, 0) / 10 + random.logistic(size=count) > 0, "yes", "no"
)
ages = np.where(random.random(count) < 0.03, "", age.astype(str))
ids = [f"C{1000 + n}" for n in range(count)]
header = "customer_id", "age", "months", "contract", "bill", "support_calls", "churn"
rows = list(zip(ids, ages, months, contract, bill, calls, churn, strict=True))
for name, some in ("customers.csv", rows[:1200]), ("new-customers.csv", rows[1200:]):
    with Path(__file__).with_name(name).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *some])

"""California house values, from the raw table to a tuned blend of networks.

The data is the 1990 census table of R. Kelley Pace and Ronald Barry, "Sparse Spatial
Autoregressions" (1997), as the housing.csv of Aurélien Géron's ageron/data. It needs the `tabular`
extra.
"""

import argparse

import pandas as pd
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

from abreast.tabular import TabularRegressor

TARGET, TEXT = "median_house_value", "ocean_proximity"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="housing.csv")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the fit")
    parser.add_argument("--configs", type=int, default=8)
    parser.add_argument("--separator", default=",", help="between cells")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--skip", type=int, default=0, help="the lines above the column names")
    parser.add_argument("--encoding", default="utf-8")
    given = parser.parse_args()
    form = {"sep": given.separator, "decimal": given.decimal, "encoding": given.encoding}
    try:
        table = pd.read_csv(given.path, skiprows=given.skip, index_col=False, **form)
        table = table.dropna(how="all")  # as spreadsheets write an empty row
    except (OSError, LookupError, ValueError) as error:
        parser.error(f"cannot read {given.path}: {error}. See --encoding, --separator and --skip")
    if TARGET not in table:
        parser.error(f"{TARGET} is not among the columns {list(table)}. See --separator and --skip")
    if words := [name for name in table.select_dtypes(exclude="number") if name != TEXT]:
        parser.error(f"the columns {words} must hold plain numbers. See --decimal")

    x, y = table.drop(columns=TARGET), table[TARGET]
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=given.seed)
    model = TabularRegressor(n_configs=given.configs, random_state=given.seed, verbose=True)
    model.fit(x, y)
    print(model.leaderboard_.round(3).to_string())
    print(f"Test RMSE {root_mean_squared_error(y_test, model.predict(x_test)):.0f}")


if __name__ == "__main__":
    main()

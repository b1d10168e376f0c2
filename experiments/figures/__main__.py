"""Makes the tables of the docs and the charts in docs/plots from the raw results."""

import argparse
import sys

from experiments.figures import charts, tables


def main() -> None:
    argparse.ArgumentParser("python -m experiments.figures", description=__doc__).parse_args()
    try:
        texts = {page: tables.filled(page) for page in tables.PAGES}
    except ValueError as error:
        sys.exit(str(error))
    for page, text in texts.items():
        page.write_text(text)
    for name in charts.CHARTS:
        charts.draw(name)


if __name__ == "__main__":
    main()

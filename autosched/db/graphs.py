"""Stores the graphs of the models that GPU kernels came from, to check an export against."""

import json

from autosched.db.connection import Connection
from autosched.db.inputs import path_text
from autosched.workloads.lines import parse_line
from autosched.workloads.uses import ModelGraph, Product, Use


def add_graph(connection: Connection, graph: ModelGraph) -> None:
    description = {
        "dimensions": dict(graph.dimensions),
        "products": [
            [product.workload and product.workload.line, product.use.name, count]
            for product, count in graph.products.items()
        ],
        "listed": sorted(workload.line for workload in graph.listed),
    }
    values = path_text(graph.path), json.dumps(description)
    connection.query("INSERT OR IGNORE INTO graphs (path, description) VALUES (?, ?)", values)


def graphs_in(connection: Connection) -> list[ModelGraph]:
    rows = connection.query("SELECT path, description FROM graphs ORDER BY rowid")
    try:
        return [_graph(*row) for row in rows]
    except (ValueError, TypeError, LookupError) as error:
        raise connection.damaged(f"a model's graph cannot be read: {error}") from error


def _graph(path: str, description: str) -> ModelGraph:
    stored = json.loads(description)
    products = {
        Product(line and parse_line(line), Use[use]): count
        for line, use, count in stored["products"]
    }
    listed = frozenset(map(parse_line, stored["listed"]))
    return ModelGraph(path, stored["dimensions"], products, listed)

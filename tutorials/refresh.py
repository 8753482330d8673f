"""Run notebooks and store their outputs, without progress bars or this machine's paths."""

import argparse
import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

SETUP = "%matplotlib inline\n%config InlineBackend.print_figure_kwargs = {'dpi': 80}"


def tidy(output):
    """Of what a cell wrote to stderr, only the user warnings' messages stay."""
    if output.get("name") == "stderr":
        output.text = "".join(
            re.findall(r"\b(?:User|Input|Prior|Posterior|Performance)Warning: .*\n", output.text)
        )
        return output if output.text else None
    return None if "application/vnd.jupyter.widget-view+json" in output.get("data", {}) else output


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    notebook.cells.insert(0, nbformat.v4.new_code_cell(SETUP))
    NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    del notebook.cells[0]
    for count, cell in enumerate((c for c in notebook.cells if c.cell_type == "code"), start=1):
        cell.outputs = list(filter(None, map(tidy, cell.outputs)))
        for numbered in (cell, *(output for output in cell.outputs if "execution_count" in output)):
            numbered.execution_count = count
    notebook.metadata = metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="+", type=Path)
    for path in parser.parse_args().notebooks:
        refresh(path)

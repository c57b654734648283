"""Reading a report as the eye does: a point's value comes from the labels of the grid lines around it."""

import re

import lxml.html
import numpy as np


def _points(path):
    return np.array(re.findall(r"-?[\d.]+", path.get("d")), dtype=float).reshape(-1, 2)


class Chart:
    def __init__(self, figure):
        self._figure = figure
        self.texts = [text.text_content() for text in figure.iter("text")]
        self.is_log = "log scale" in self.texts

    def curve(self, number=0):
        """(step, value) pairs."""
        return self._read(_points(self._figure.xpath(f".//g[@id='curve-{number}']/path")[0]))

    def band(self):
        """The lowest and the highest value."""
        (group,) = self._figure.xpath(".//g[contains(@id, 'PolyCollection')]")
        shifts = [[float(use.get("x")), float(use.get("y"))] for use in group.iter("use")]
        values = self._read(_points(next(group.iter("path"))) + (shifts or 0))[:, 1]
        return values.min(), values.max()

    def marks(self, kind):
        groups = self._figure.xpath(f".//g[@id='{kind}']")
        places = [float(use.get("x")) for group in groups for use in group.iter("use")]
        places += [_points(path)[0, 0] for group in groups for path in group.xpath("path")]
        return sorted(round(self._along(0, place)) for place in places)

    def _read(self, points):
        return np.stack([self._along(0, points[:, 0]), self._along(1, points[:, 1])], axis=1)

    def _along(self, axis, places):
        ticks = self._figure.xpath(f".//g[starts-with(@id, '{'xy'[axis]}tick_')][.//text]")
        at = [_points(next(tick.iter("path")))[0, axis] for tick in ticks]
        labels = [next(tick.iter("text")).text.replace(",", "").replace("%", "e-2") for tick in ticks]
        values, log = np.array(labels, dtype=float), axis and self.is_log
        line = np.polyfit(at, np.log(values) if log else values, 1)
        return np.exp(np.polyval(line, places)) if log else np.polyval(line, places)


class Page:
    def __init__(self, path):
        self.source = path.read_text(encoding="utf-8")
        self.root = lxml.html.fromstring(self.source)
        self.charts = {figure[0].text: Chart(figure) for figure in self.root.iter("figure")}
        self.facts = {name.text: name.getnext().text for name in self.root.iter("dt")}
        self.warnings = [warning.text for warning in self.root.find_class("warning")]
        self.tables = {
            details[0].text: [[cell.text_content() for cell in row] for row in details.iter("tr")]
            for details in self.root.iter("details")
        }

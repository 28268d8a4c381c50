//! Draws charts as SVG.

use std::ops::Range;

use maud::{Markup, PreEscaped};
use plotters::prelude::*;

use crate::Point;

const SIZE: (u32, u32) = (440, 250);
const INK: RGBColor = RGBColor(70, 78, 90);
const GRID: RGBColor = RGBColor(228, 231, 236);
const BLUE: RGBColor = RGBColor(31, 100, 184);
const ORANGE: RGBColor = RGBColor(200, 96, 16);

#[derive(Clone, Copy)]
pub struct Axis<'a> {
    pub title: &'a str,
    pub label: &'a dyn Fn(&f64) -> String,
    /// The axis reaches at least these values.
    pub covers: &'a [f64],
}

#[derive(Default)]
pub struct Chart<'a> {
    pub line: &'a [Point],
    pub dots: &'a [Point],
    /// Triangles differ from dots in colour as well as shape.
    pub triangles: &'a [Point],
    /// The guide is a dashed line to compare with.
    pub guide: &'a [Point],
}

impl Chart<'_> {
    pub fn draw(&self, x: Axis, y: Axis) -> Markup {
        let mut svg = String::new();
        PreEscaped(self.draw_into(&mut svg, x, y).map_or(String::new(), |()| svg))
    }

    fn draw_into(&self, svg: &mut String, x: Axis, y: Axis) -> Result<(), Box<dyn std::error::Error>> {
        let finite =
            |points: &[Point]| points.iter().copied().filter(|it| (it.0 + it.1).is_finite()).collect::<Vec<_>>();
        let all = finite(&[self.line, self.dots, self.triangles, self.guide].concat());
        let ranges = (span(all.iter().map(|it| it.0), x.covers), span(all.iter().map(|it| it.1), y.covers));
        let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
        let mut frame = ChartBuilder::on(&area);
        frame.margin(10).margin_right(22).x_label_area_size(42).y_label_area_size(60);
        let mut chart = frame.build_cartesian_2d(ranges.0, ranges.1)?;
        let font = ("sans-serif", 16).into_font().color(&INK);
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x.title)
            .x_label_formatter(x.label)
            .x_labels(7)
            .y_desc(y.title)
            .y_label_formatter(y.label)
            .y_labels(6);
        mesh.label_style(font).axis_style(INK).bold_line_style(GRID).max_light_lines(0).draw()?;
        chart.draw_series(DashedLineSeries::new(finite(self.guide), 5, 4, INK.into()))?;
        chart.draw_series(LineSeries::new(finite(self.line), BLUE.stroke_width(2)))?;
        chart.draw_series(finite(self.dots).into_iter().map(|at| Circle::new(at, 4, BLUE.filled())))?;
        chart.draw_series(finite(self.triangles).into_iter().map(|at| TriangleMarker::new(at, 6, ORANGE.filled())))?;
        Ok(area.present()?)
    }
}

/// Returns the range of an axis, with a little room at each end that is not zero.
fn span(values: impl Iterator<Item = f64>, covers: &[f64]) -> Range<f64> {
    let values = values.chain(covers.iter().copied()).map(|it| (it, it));
    let (least, most) = values.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0));
    let room = if most > least { 0.05 * (most - least) } else { 1.0 };
    let widen = |end: f64, by: f64| if end == 0.0 && most > least { end } else { end + by };
    widen(least, -room)..widen(most, room)
}

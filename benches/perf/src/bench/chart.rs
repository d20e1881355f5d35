//! Plots, as SVG.

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::summary::{Spread, number};

const WIDTH_PIXELS: u32 = 720;
/// These can be told apart with any kind of colour vision (Okabe and Ito).
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) struct Chart {
    title: String,
    shape: Shape,
}

enum Shape {
    Bars(Vec<(String, Spread)>),
    Lines(Lines),
}

/// Named series of values, over evenly spaced settings.
pub(super) struct Lines {
    pub(super) axis: &'static str,
    pub(super) settings: Vec<String>,
    pub(super) series: Vec<(&'static str, Vec<f64>)>,
    pub(super) is_logarithmic: bool,
}

impl Chart {
    /// Each labelled bar reaches its median, and a line shows its range.
    pub(super) fn bars(title: impl Into<String>, bars: Vec<(String, Spread)>) -> Self {
        Self { title: title.into(), shape: Shape::Bars(bars) }
    }

    pub(super) fn lines(title: String, lines: Lines) -> Self {
        Self { title, shape: Shape::Lines(lines) }
    }

    pub(super) fn svg(&self) -> Result<String> {
        let height = match &self.shape {
            Shape::Bars(bars) => 60 + 30 * bars.len() as u32,
            Shape::Lines(_) => 380,
        };
        let mut svg = String::new();
        {
            let root =
                SVGBackend::with_string(&mut svg, (WIDTH_PIXELS, height)).into_drawing_area();
            root.fill(&WHITE)?;
            let area = root.margin(8, 8, 8, 16).titled(&self.title, ("sans-serif", 20))?;
            match &self.shape {
                Shape::Bars(bars) => draw_bars(&area, bars)?,
                Shape::Lines(lines) => draw_lines(&area, lines)?,
            }
            root.present()?;
        }
        Ok(svg)
    }
}

fn draw_bars(area: &Area<'_>, bars: &[(String, Spread)]) -> Result<()> {
    let most = bars.iter().map(|(_, spread)| spread.max).fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| 230 + (value / most * 390.0) as i32;
    for (row, (label, Spread { median, min, max })) in bars.iter().enumerate() {
        let y = 22 + 30 * row as i32;
        area.draw_text(label, &text_style(HPos::Right, &BLACK), (220, y))?;
        area.draw(&Rectangle::new([(x(0.0), y - 10), (x(*median), y + 10)], COLOURS[5].filled()))?;
        area.draw(&PathElement::new([(x(*min), y), (x(*max), y)], BLACK.stroke_width(2)))?;
        area.draw_text(&number(*median), &text_style(HPos::Left, &BLACK), (x(*max) + 8, y))?;
    }
    Ok(())
}

fn draw_lines(area: &Area<'_>, lines: &Lines) -> Result<()> {
    let Lines { axis, settings, series, is_logarithmic } = lines;
    let scale = |value: f64| if *is_logarithmic { value.max(1.0).log10() } else { value };
    let label = |scaled: &f64| {
        if *is_logarithmic {
            format!("{:.0}", 10f64.powf(*scaled))
        } else {
            ((scaled * 1e3).round() / 1e3).to_string()
        }
    };
    let values = series.iter().flat_map(|(_, values)| values);
    let most = values.map(|&value| scale(value)).fold(0.01, f64::max);
    // A logarithmic axis ends at a power of ten, and has a label at each.
    let top = if *is_logarithmic { most.ceil() } else { 1.1 * most };
    let labels = if *is_logarithmic { top as usize + 1 } else { 6 };

    let (plot, legend) = area.split_horizontally(590);
    let mut chart = ChartBuilder::on(&plot)
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0..settings.len() - 1, 0.0..top)?;
    chart
        .configure_mesh()
        // Asking for no light lines makes plotters loop for ever on an axis of integers.
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc(*axis)
        .x_labels(settings.len())
        .x_label_formatter(&|&index| settings[index].clone())
        .y_labels(labels)
        .y_label_formatter(&label)
        .draw()?;
    for (row, ((name, values), colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let points = values.iter().map(|&value| scale(value)).enumerate();
        let line = LineSeries::new(points, colour.filled().stroke_width(2));
        chart.draw_series(line.point_size(3))?;
        legend.draw_text(name, &text_style(HPos::Left, colour), (4, 24 + 22 * row as i32))?;
    }
    Ok(())
}

fn text_style(anchor: HPos, colour: &RGBColor) -> TextStyle<'_> {
    ("sans-serif", 16).into_font().color(colour).pos(Pos::new(anchor, VPos::Center))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_is_drawn_with_its_labels_whatever_the_values() {
        const NAMES: [&str; 2] = ["first", "second"];
        for value in [0.0, 0.5, 123_456.0, f64::NAN] {
            let lines = |is_logarithmic| {
                let series = NAMES.map(|name| (name, vec![value, 2.0])).into();
                let settings = NAMES.map(String::from).into();
                Shape::Lines(Lines { axis: "axis", settings, series, is_logarithmic })
            };
            let bars = NAMES.map(|name| (name.to_owned(), Spread::of([value], |value| value)));
            for shape in [Shape::Bars(bars.into()), lines(false), lines(true)] {
                let svg = Chart { title: "a < b".into(), shape }.svg().unwrap();
                assert!(svg.contains("a &lt; b") && svg.contains("second"), "{svg}");
            }
        }
    }
}

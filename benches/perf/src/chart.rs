//! Plots, as SVG.

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

const SIZE: (u32, u32) = (720, 380);
/// Told apart with any kind of colour vision (Okabe and Ito).
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(crate) struct Chart {
    pub(crate) title: String,
    pub(crate) shape: Shape,
}

pub(crate) enum Shape {
    /// Each bar has a label, a median, and a range.
    Bars(Vec<(String, [f64; 3])>),
    /// Series over evenly spaced settings.
    Lines {
        axis: &'static str,
        settings: Vec<String>,
        series: Vec<(String, Vec<f64>)>,
        logarithmic: bool,
    },
    /// A row for each client and a column for each server. `None` is unavailable.
    Heat { names: Vec<String>, cells: Vec<Option<f64>> },
}

impl Chart {
    pub(crate) fn svg(&self) -> Result<String> {
        let mut svg = String::new();
        let height =
            if let Shape::Bars(bars) = &self.shape { 60 + 30 * bars.len() as u32 } else { SIZE.1 };
        let root = SVGBackend::with_string(&mut svg, (SIZE.0, height)).into_drawing_area();
        root.fill(&WHITE)?;
        let area = root.margin(8, 8, 8, 16).titled(&self.title, ("sans-serif", 20))?;
        match &self.shape {
            Shape::Bars(bars) => draw_bars(&area, bars),
            Shape::Lines { axis, settings, series, logarithmic } => {
                draw_lines(&area, axis, settings, series, *logarithmic)
            }
            Shape::Heat { names, cells } => draw_heat(&area, names, cells),
        }?;
        root.present()?;
        drop((area, root));
        Ok(svg)
    }
}

/// Three significant digits, or all of a whole number.
pub(crate) fn number(value: f64) -> String {
    let decimals = (2.0 - value.abs().max(0.01).log10().floor()).max(0.0) as usize;
    format!("{value:.decimals$}")
}

fn text(
    area: &Area<'_>,
    text: &str,
    at: (i32, i32),
    anchor: HPos,
    colour: &RGBColor,
) -> Result<()> {
    Ok(area.draw_text(
        text,
        &("sans-serif", 16).into_font().color(colour).pos(Pos::new(anchor, VPos::Center)),
        at,
    )?)
}

fn draw_bars(area: &Area<'_>, bars: &[(String, [f64; 3])]) -> Result<()> {
    let most = bars.iter().map(|(_, [.., max])| *max).fold(f64::MIN_POSITIVE, f64::max);
    let x = |value: f64| 230 + (value / most * 390.0) as i32;
    for (row, (label, [median, min, max])) in bars.iter().enumerate() {
        let y = 22 + 30 * row as i32;
        text(area, label, (220, y), HPos::Right, &BLACK)?;
        area.draw(&Rectangle::new([(x(0.0), y - 10), (x(*median), y + 10)], COLOURS[5].filled()))?;
        area.draw(&PathElement::new([(x(*min), y), (x(*max), y)], BLACK.stroke_width(2)))?;
        text(area, &number(*median), (x(*max) + 8, y), HPos::Left, &BLACK)?;
    }
    Ok(())
}

fn draw_lines(
    area: &Area<'_>,
    axis: &str,
    settings: &[String],
    series: &[(String, Vec<f64>)],
    logarithmic: bool,
) -> Result<()> {
    let scale = |value: f64| if logarithmic { value.max(1.0).log10() } else { value };
    let most = series
        .iter()
        .flat_map(|(_, values)| values)
        .map(|&value| scale(value))
        .fold(0.01, f64::max);
    let (plot, legend) = area.split_horizontally(if series.len() > 1 { 590 } else { 690 });
    let (top, ticks) =
        if logarithmic { (most.ceil(), most.ceil() as usize + 1) } else { (1.1 * most, 6) };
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
        .x_desc(axis)
        .x_labels(settings.len())
        .x_label_formatter(&|&index| settings[index].clone())
        .y_labels(ticks)
        .y_label_formatter(&|&value| {
            if logarithmic {
                format!("{:.0}", 10f64.powf(value))
            } else {
                format!("{}", (value * 1e3).round() / 1e3)
            }
        })
        .draw()?;
    for (row, ((name, values), colour)) in series.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let points = values.iter().map(|&value| scale(value)).enumerate();
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
        if series.len() > 1 {
            text(&legend, name, (4, 24 + 22 * row as i32), HPos::Left, colour)?;
        }
    }
    Ok(())
}

fn draw_heat(area: &Area<'_>, names: &[String], cells: &[Option<f64>]) -> Result<()> {
    let most = cells.iter().flatten().copied().fold(f64::MIN_POSITIVE, f64::max);
    let (width, height) = (570 / names.len() as i32, 290 / names.len() as i32);
    text(area, "client \\ server", (112, 22), HPos::Right, &BLACK)?;
    for (index, cell) in cells.iter().enumerate() {
        let (row, column) = (index / names.len(), index % names.len());
        let (x, y) = (120 + width * column as i32, 40 + height * row as i32);
        let middle = (x + width / 2, y + height / 2);
        let fill = cell.map_or(BLACK.mix(0.06), |value| COLOURS[5].mix((value / most).powi(2)));
        area.draw(&Rectangle::new(
            [(x + 1, y + 1), (x + width - 1, y + height - 1)],
            fill.filled(),
        ))?;
        text(area, &cell.map_or("unavailable".into(), number), middle, HPos::Center, &BLACK)?;
        if row == column {
            text(area, &names[row], (middle.0, 22), HPos::Center, &BLACK)?;
            text(area, &names[row], (112, middle.1), HPos::Right, &BLACK)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_is_drawn_with_its_labels_whatever_the_values() {
        let names = || vec!["first".to_owned(), "second".into()];
        for value in [0.0, 0.5, 123_456.0, f64::NAN] {
            let lines = |logarithmic| {
                let series = names().into_iter().map(|name| (name, vec![value, 2.0])).collect();
                Shape::Lines { axis: "axis", settings: names(), series, logarithmic }
            };
            for shape in [
                Shape::Bars(names().into_iter().map(|name| (name, [value; 3])).collect()),
                Shape::Heat { names: names(), cells: vec![Some(value), None, None, Some(1.0)] },
                lines(false),
                lines(true),
            ] {
                let svg = Chart { title: "a < b".into(), shape }.svg().unwrap();
                assert!(svg.contains("a &lt; b") && svg.contains("second"), "{svg}");
            }
        }
    }
}

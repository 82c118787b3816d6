//! Draws quality against bits as SVG.

use std::fmt::Write;

const WIDTH: f64 = 640.0;
const HEIGHT: f64 = 420.0;
const MARGIN: f64 = 64.0;

pub(crate) struct Point {
    pub(crate) label: &'static str,
    pub(crate) bits: f64,
    /// Above zero, since its axis is logarithmic.
    pub(crate) loss: f64,
}

pub(crate) fn draw(points: &[Point], loss_name: &str) -> Result<String, std::fmt::Error> {
    let limits = |of: fn(&Point) -> f64| {
        let (low, high) = points
            .iter()
            .map(of)
            .fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        ((low - 0.01).floor() as i32, (high + 0.01).ceil() as i32)
    };
    let bits = limits(|point| point.bits);
    let decades = limits(|point| point.loss.log10());
    let share =
        |value: f64, (low, high): (i32, i32)| (value - f64::from(low)) / f64::from(high - low);
    let x = |value: f64| MARGIN + share(value, bits) * (WIDTH - 2.0 * MARGIN);
    let y = |decade: f64| HEIGHT - MARGIN - share(decade, decades) * (HEIGHT - 1.5 * MARGIN);
    let left = MARGIN;
    let right = WIDTH - MARGIN;
    let top = MARGIN / 2.0;
    let bottom = HEIGHT - MARGIN;

    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{}" y="{}" text-anchor="middle">bits per weight</text>
<text transform="translate(16 {}) rotate(-90)" text-anchor="middle">{loss_name}</text>
"#,
        WIDTH / 2.0,
        bottom + 40.0,
        HEIGHT / 2.0,
    );
    for tick in (bits.0..=bits.1).step_by(((bits.1 - bits.0) as usize).div_ceil(16)) {
        let x = x(tick.into());
        writeln!(svg, r##"<path d="M{x:.1} {top}V{bottom}" stroke="#ddd"/>"##)?;
        writeln!(
            svg,
            r#"<text x="{x:.1}" y="{}" text-anchor="middle">{tick}</text>"#,
            bottom + 18.0
        )?;
    }
    for tick in decades.0..=decades.1 {
        let y = y(tick.into());
        let label =
            if tick.abs() < 5 { format!("{}", 10f32.powi(tick)) } else { format!("1e{tick}") };
        writeln!(svg, r##"<path d="M{left} {y:.1}H{right}" stroke="#ddd"/>"##)?;
        writeln!(
            svg,
            r#"<text x="{}" y="{:.1}" text-anchor="end">{label}</text>"#,
            left - 6.0,
            y + 4.0
        )?;
    }
    let mut order = Vec::from_iter(
        points.iter().map(|point| (x(point.bits), y(point.loss.log10()), point.label)),
    );
    order.sort_by(|a, b| a.1.total_cmp(&b.1));
    let mut last_label = (f64::MIN, f64::MIN);
    for (x, y, label) in order {
        // A label moves down if it would cover the one before it.
        let is_near = (x - last_label.0).abs() < 40.0;
        last_label = (x, if is_near { (y + 4.0).max(last_label.1 + 12.0) } else { y + 4.0 });
        writeln!(svg, r##"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="#1f6fb2"/>"##)?;
        writeln!(svg, r#"<text x="{:.1}" y="{:.1}">{label}</text>"#, x + 8.0, last_label.1)?;
    }
    Ok(svg + "</svg>\n")
}

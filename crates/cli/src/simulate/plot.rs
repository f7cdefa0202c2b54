//! A forecast as a chart of goodput against spares.

use std::fmt::Write;

use remuster_sim::replay::{Outcome, STRATEGIES};

use super::Forecast;
use super::show::{choice, heading, percent};

/// Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes distinguish lines that
/// coincide.
const PENS: [(&str, &str); 4] =
    [("#d55e00", "none"), ("#e69f00", "9 4"), ("#0072b2", "3 4"), ("#009e73", "none")];
const WIDTH: f64 = 330.0;
const HEIGHT: f64 = 250.0;

/// Draws two panels: the whole range of goodput, and the top of it, where the choice is made.
pub fn svg(forecast: &Forecast) -> String {
    let results = &forecast.results;
    let goodputs = || results.iter().map(|own| own.shares.goodput);
    let top = goodputs().fold(0.0, f64::max);
    let near = goodputs().filter(|&own| own > top - 0.05).fold(top, f64::min);
    let high = ((top * 100.0).floor() + 1.0).min(100.0) / 100.0;
    let low = ((near * 100.0).floor() / 100.0).min(high - 0.01);
    let mut page = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 400" role="img" font-family="sans-serif" font-size="12">"#,
    );
    let best =
        forecast.best.map(|own| format!("Best: {}, {}", choice(&own), percent(own.shares.goodput)));
    let _ = write!(
        page,
        r#"<title>Goodput against spares</title><rect width="840" height="400" fill="white"/>
<text x="60" y="24" font-size="16">{}</text><text x="60" y="44">{}</text>"#,
        best.unwrap_or_default(),
        heading(forecast)
    );
    page += &panel(results, 60.0, (0.0, 1.0), "Goodput");
    page += &panel(results, 480.0, (low, high), "The top of that range");
    for (index, own) in results.chunk_by(|a, b| a.strategy == b.strategy).enumerate() {
        let (x, pen) = (60 + 150 * index, pen(&own[0]));
        let _ = write!(
            page,
            r#"<path d="M{x} 382h28" {pen}/><text x="{}" y="386">{}</text>"#,
            x + 34,
            own[0].strategy
        );
    }
    page + "</svg>\n"
}

fn pen(outcome: &Outcome) -> String {
    let index = STRATEGIES.iter().position(|&strategy| strategy == outcome.strategy);
    let (colour, dashes) = PENS[index.unwrap_or(0)];
    format!(r#"fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#)
}

fn panel(results: &[Outcome], left: f64, (low, high): (f64, f64), title: &str) -> String {
    let most = results.iter().map(|own| own.spares).max().unwrap_or(0).max(1);
    let x = |own: &Outcome| WIDTH * f64::from(own.spares) / f64::from(most);
    let y = |share: f64| HEIGHT * (high - share) / (high - low);
    let mut grid = format!(
        r#"<text y="-10" font-weight="bold">{title}</text><text x="{}" y="{}" text-anchor="middle">Spares</text>"#,
        WIDTH / 2.0,
        HEIGHT + 34.0
    );
    for share in (0..=4).map(|quarter| low + (high - low) * f64::from(quarter) / 4.0) {
        let _ = write!(
            grid,
            r##"<path d="M0 {0:.1}h{WIDTH}" stroke="#ddd"/><text x="-6" y="{0:.1}" dy="4" text-anchor="end">{1}</text>"##,
            y(share),
            percent(share).replace(".00", "")
        );
    }
    let mut lines = String::new();
    for (index, series) in results.chunk_by(|a, b| a.strategy == b.strategy).enumerate() {
        let (mut points, pen) = (String::new(), pen(&series[0]));
        for own in series {
            let (x, y, goodput) = (x(own), y(own.shares.goodput), percent(own.shares.goodput));
            let _ = write!(points, "{x:.1},{y:.1} ");
            let _ = write!(
                lines,
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="2" {pen}><title>{}: {goodput}</title></circle>"#,
                choice(own)
            );
            if index == 0 {
                let (below, spares) = (HEIGHT + 18.0, own.spares);
                let _ = write!(
                    grid,
                    r#"<text x="{x:.1}" y="{below}" text-anchor="middle">{spares}</text>"#
                );
            }
        }
        let _ = write!(lines, r#"<polyline points="{points}" {pen}/>"#);
    }
    // An inner `svg` clips what lies below the range.
    let (width, height) = (WIDTH + 8.0, HEIGHT + 8.0);
    format!(
        r#"
<g transform="translate({left} 80)">{grid}
<svg x="-4" y="-4" width="{width}" height="{height}" viewBox="-4 -4 {width} {height}">{lines}</svg></g>"#
    )
}

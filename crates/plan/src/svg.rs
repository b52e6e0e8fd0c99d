//! A plan as a picture: one bar for each device's memory.

use crate::size::show;
use crate::table::speeds;
use crate::{Device, Explanation, Plan};

const WIDTH: f64 = 860.0;
const MARGIN: f64 = 20.0;
const BAR_WIDTH: f64 = WIDTH - 2.0 * MARGIN;
const ROW_HEIGHT: f64 = 52.0;
const LEGEND: [(&str, &str); 5] =
    [("weights", "#0072b2"), ("cache", "#e69f00"), ("scratch", "#009e73"), ("free", "#e8e8e8"), ("reserve", "#999999")];

/// Makes text safe inside XML, as an element's content or an attribute.
fn escape(text: &str) -> String {
    let printable: String = text
        .chars()
        .filter(|&character| !character.is_control() && !('\u{fffe}'..='\u{ffff}').contains(&character))
        .collect();
    printable.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn text(x: f64, y: f64, style: &str, content: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {style}>{}</text>"#, escape(content))
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" fill="{colour}"/>"#)
}

pub fn svg(plans: &[Plan], title: &str, explanation: &Explanation) -> String {
    let used = plans.iter().flat_map(|plan| &plan.stages).map(|stage| {
        let note = format!(
            "{}; {} planned; {:.1} ms a token",
            stage.holdings(),
            show(stage.bytes),
            stage.decode_seconds * 1e3
        );
        (&stage.device, [stage.weight_bytes(), stage.cache_bytes, stage.scratch_bytes], note)
    });
    let unused = explanation.unused.iter().filter(|(device, _)| !device.is_host());
    let rows: Vec<_> =
        used.chain(unused.map(|(device, reason)| (device, [0; 3], format!("not used: {reason}")))).collect();
    // The host's memory would dwarf the cards', so its bar may be cut short.
    let extent = |(device, parts, _): &(&Device, [u64; 3], _)| {
        if device.is_host() { parts.iter().sum() } else { device.memory }
    };
    let scale = BAR_WIDTH / rows.iter().map(extent).max().unwrap_or(1).max(1) as f64;

    let mut shapes = vec![
        text(MARGIN, 30.0, r#"font-size="17" font-weight="bold""#, title),
        text(
            MARGIN,
            52.0,
            "",
            &format!("Predicted: {}; context {}", plans[0].speeds_line(), plans[0].layout.capacity.context),
        ),
    ];
    let mut y = 72.0;
    if let Some(other) = explanation.by_memory {
        shapes.push(text(MARGIN, y, "", &format!("Split by memory instead: {}", speeds(other))));
        y += 20.0;
    }
    for (device, [weights, cache, scratch], note) in rows {
        let cut = if device.memory as f64 * scale > BAR_WIDTH + 1.0 { ", not all shown" } else { "" };
        shapes.push(text(
            MARGIN,
            y + 16.0,
            r#"font-weight="bold""#,
            &format!("{} ({}{cut})", device.id, show(device.memory)),
        ));
        shapes.push(text(WIDTH - MARGIN, y + 16.0, r#"text-anchor="end" font-size="12""#, &note));
        let free = device.budget().saturating_sub(weights + cache + scratch);
        let mut x = 0.0;
        for (bytes, (_, colour)) in [weights, cache, scratch, free, device.reserve].into_iter().zip(LEGEND) {
            let width = (bytes as f64 * scale).min(BAR_WIDTH - x);
            shapes.push(rectangle(MARGIN + x, y + 23.0, width, 20.0, colour));
            x += width;
        }
        y += ROW_HEIGHT;
    }
    for (x, (name, colour)) in (0..).map(|index| MARGIN + 100.0 * f64::from(index)).zip(LEGEND) {
        shapes.extend([rectangle(x, y + 8.0, 14.0, 14.0, colour), text(x + 20.0, y + 20.0, "", name)]);
    }
    let height = y + 40.0;
    let frame = format!(
        r#"width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13""#
    );
    let background = rectangle(0.0, 0.0, WIDTH, height, "white");
    format!("<svg xmlns=\"http://www.w3.org/2000/svg\" {frame}>\n{background}\n{}\n</svg>\n", shapes.join("\n"))
}

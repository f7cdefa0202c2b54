//! The two whole documents: the dashboard's frame, and a report that stands alone.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use remuster_controller::server::api::Explanation;
use remuster_core::Time;
use remuster_core::model::record::Report;
use remuster_core::wording::full_name;
use remuster_store::log::Excerpt;

use super::job::{self, Showing};
use super::{logs, parts};

pub const STYLE: &str = include_str!("dashboard.css");
pub const SCRIPT: &str = include_str!("dashboard.js");

const SECTIONS: [&str; 5] = ["Jobs", "Nodes", "Queues", "Services", "Costs"];
const SHORTCUTS: [(&str, &str); 7] = [
    ("1 to 5", "Jobs, nodes, queues, services, costs"),
    ("j, k", "Next and previous row"),
    ("Arrows", "Move on the map of nodes"),
    ("/", "Search"),
    ("p", "Pause or resume updates"),
    ("t", "Light or dark"),
    ("?", "This list"),
];

fn head(title: &str) -> Markup {
    html! {
        meta charset="utf-8";
        meta name="viewport" content="width=device-width, initial-scale=1";
        link rel="icon" href="data:,";
        title { (title) }
    }
}

/// The dashboard's frame. Its URLs are relative, so that it also works behind a proxy's prefix.
pub fn frame() -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                (head("remuster"))
                link rel="stylesheet" href="dashboard.css";
                script src="dashboard.js" defer {}
            }
            body {
                header.top {
                    strong { "remuster" }
                    nav aria-label="Sections" {
                        @for name in SECTIONS { a href={ "#/" (name.to_lowercase()) } { (name) } }
                    }
                    span #status role="status" {}
                    button #pause type="button" { "Pause" }
                    button #theme type="button" { "Theme" }
                    button #help type="button" { "Keys" }
                    button #leave type="button" { "Sign out" }
                }
                main #page tabindex="-1" { noscript { "The dashboard needs JavaScript." } }
                form #enter .card hidden {
                    h1 { "Sign in" }
                    p {
                        "Open the link that " code { "remuster dashboard" } " prints, or paste a token from "
                        code { "remuster token" } "."
                    }
                    label { "Token " input name="token" type="password" autocomplete="off" required; }
                    button { "Sign in" }
                    p #refused role="alert" {}
                }
                dialog #keys aria-label="Keys" {
                    dl.facts { @for (keys, effect) in SHORTCUTS { dt { kbd { (keys) } } dd { (effect) } } }
                    form method="dialog" { button { "Close" } }
                }
            }
        }
    }
}

/// One job's page as a file, with no script. `output` is the end of its log, if that may be shown.
pub fn standalone_report(
    report: &Report,
    holdup: Option<Explanation>,
    output: Option<&Excerpt>,
    now: Time,
) -> String {
    let policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                (head(&format!("{}: remuster report", full_name(&report.job))))
                meta http-equiv="Content-Security-Policy" content=(policy);
                style { (PreEscaped(STYLE)) }
            }
            body {
                main {
                    (job::body(report, &Showing::All, holdup.as_ref(), now))
                    @if let Some(output) = output {
                        section { h2 { "Output" } (logs::lines(output, &report.job, true)) }
                    }
                    p.muted { "Written by remuster " (env!("CARGO_PKG_VERSION")) " at " (parts::moment(now)) "." }
                }
            }
        }
    };
    page.into_string()
}

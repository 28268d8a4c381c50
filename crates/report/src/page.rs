//! Renders the page, section by section.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::charts::{Axis, Chart};
use crate::{HistoryRow, Point, Report};

const MOST_LISTED: usize = 12;

pub fn render(report: &Report) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "stis: " (report.database) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Indexes of " (report.database) }
                p.note { (report.byline) }
                dl { @for (label, fact) in &report.facts { div { dt { (label) } dd { (fact) } } } }
                (section("Where the time goes", report.statements.is_empty(), "No traffic that you may see has been captured.", || statements(report)))
                (section("Advice", report.steps.is_empty(), "No index is worth building or dropping.", || advice(report)))
                div.columns {
                    (section("Gain against budget", report.gains.len() < 2, "No new index would pay at any budget.", || gains(report)))
                    (section("Predicted against measured gain", report.trials.is_empty(), "No index has been timed yet.", || trials(report)))
                }
                @if !report.trials.is_empty() { (trial_table(report)) }
                (section("Plans before and after", report.plans.is_empty(), "The advice changes no plan that you may see.", || plans(report)))
                (section("Drift and actions", report.drifts.is_empty() && report.actions.is_empty(), "The worker has done nothing yet.", || time_line(report)))
                (section("Training", report.losses.is_empty(), "No model has been trained yet.", || training(report)))
            }
        }
    };
    page.into_string()
}

fn section(title: &str, is_empty: bool, otherwise: &str, body: impl FnOnce() -> Markup) -> Markup {
    html! { section { h2 { (title) } @if is_empty { p.note { (otherwise) } } @else { (body()) } } }
}

fn figure(chart: Markup, caption: &str) -> Markup {
    html! { figure { (chart) figcaption.note { (caption) } } }
}

fn and_more(count: usize, what: &str) -> Markup {
    html! { @if count > MOST_LISTED { p.note { "And " (count - MOST_LISTED) " more, in " (what) "." } } }
}

fn percent(share: &f64) -> String {
    format!("{:.*}%", usize::from(*share > 0.0 && *share < 0.0995), share * 100.0)
}

/// Formats a number to about three digits, without zeros at the end of a fraction.
fn number(value: &f64) -> String {
    let decimals = (2.0 - value.abs().max(1e-3).log10().floor()).clamp(0.0, 4.0) as i32;
    ((value * 10_f64.powi(decimals)).round() / 10_f64.powi(decimals) + 0.0).to_string()
}

fn statements(report: &Report) -> Markup {
    html! {
        ol.rows {
            @for it in report.statements.iter().take(MOST_LISTED) {
                li {
                    div.figures {
                        b { (percent(&it.share)) }
                        span.bar { span style={ "width:" (percent(&it.share)) } {} }
                        span.note { (number(&it.calls.round())) (PreEscaped(" &times; ")) (number(&it.milliseconds)) " ms" }
                    }
                    code { (it.text) }
                }
            }
        }
        (and_more(report.statements.len(), "stis_workload"))
    }
}

fn advice(report: &Report) -> Markup {
    html! {
    ol.rows {
        @for step in &report.steps {
            li {
                div.figures {
                    @if let Some(share) = &step.time_saved { b { "saves " (percent(share)) } }
                    @if let Some(size) = &step.size { span.note { (size) } }
                }
                div { code { (step.ddl) } p.note { (step.reason) } }
            }
        }
    }
    }
}

fn plans(report: &Report) -> Markup {
    html! {
        @for plans in &report.plans {
            article {
                h3 { code { (plans.statement) } }
                div.columns {
                    div { h4 { "Before" } pre { (plans.before) } }
                    div { h4 { "After" } pre { (plans.after) } }
                }
            }
        }
    }
}

fn gains(report: &Report) -> Markup {
    let (most, best) = report.gains.iter().fold((0.0, 0.0), |top: Point, it| (top.0.max(it.0), top.1.max(it.1)));
    let budget = [(report.budget_megabytes, 0.0), (report.budget_megabytes, best)];
    let (guide, caption) = match report.budget_megabytes <= 1.5 * most {
        true => (&budget[..], "Predicted, less the cost to writes. The dashes mark what is left of the budget."),
        false => (&[][..], "Predicted, less the cost to writes. The budget has room for all of it."),
    };
    let x = Axis { title: "MB of new indexes", label: &number, covers: &[0.0] };
    let y = Axis { title: "Time saved", label: &percent, covers: &[0.0] };
    figure(Chart { line: &report.gains, dots: &report.gains, guide, ..Chart::default() }.draw(x, y), caption)
}

fn trials(report: &Report) -> Markup {
    let dots: Vec<_> = report.trials.iter().map(|it| (it.predicted.log10(), it.measured.log10())).collect();
    let most = dots.iter().map(|it| it.0.max(it.1)).filter(|it| it.is_finite()).fold(1.0, f64::max);
    let times = |power: &f64| format!("{}x", number(&10_f64.powf(*power)));
    let x = Axis { title: "Predicted speed-up", label: &times, covers: &[0.0] };
    let chart = Chart { dots: &dots, guide: &[(0.0, 0.0), (most, most)], ..Chart::default() };
    figure(chart.draw(x, Axis { title: "Measured", ..x }), "An index above the dashes did better than predicted.")
}

fn trial_table(report: &Report) -> Markup {
    html! {
        table {
            tr { th { "Index" } th { "Predicted" } th { "Measured" } }
            @for it in report.trials.iter().take(MOST_LISTED) {
                tr { td { code { (it.subject) } } td { (number(&it.predicted)) "x" } td { (number(&it.measured)) "x" } }
            }
        }
        (and_more(report.trials.len(), "the chart"))
    }
}

fn time_line(report: &Report) -> Markup {
    let ages = report.drifts.iter().map(|it| it.0).chain(report.actions.iter().map(|it| it.seconds_ago));
    let oldest = ages.fold(0.0, f64::max);
    let units = [("Days ago", 86_400.0), ("Hours ago", 3600.0), ("Minutes ago", 60.0)];
    let (title, unit) = units.into_iter().find(|it| oldest >= 2.0 * it.1).unwrap_or(("Seconds ago", 1.0));
    let line: Vec<_> = report.drifts.iter().map(|&(age, drift)| (-age / unit, drift)).collect();
    let marks = |kinds: &[&str], height: f64| {
        let wanted = report.actions.iter().filter(|it| kinds.contains(&it.action.as_str()));
        wanted.map(|it| (-it.seconds_ago / unit, height)).collect::<Vec<_>>()
    };
    let (dots, triangles) = (&marks(&["create"], 1.0), &marks(&["drop", "revert", "abandon"], 0.9));
    let x = Axis { title, label: &|time| number(&-time), covers: &[0.0] };
    let y = Axis { title: "Drift", label: &percent, covers: &[0.0, 1.0] };
    let caption =
        "The share of time that moved since the last review. Dots are builds; triangles are drops and reverts.";
    html! {
        (figure(Chart { line: &line, dots, triangles, guide: &[] }.draw(x, y), caption))
        ol.rows {
            @for HistoryRow { time, action, subject, reason, .. } in report.actions.iter().take(MOST_LISTED) {
                li {
                    div.figures { b { (action) } span.note { (time) } }
                    div { code { (subject) } p.note { (reason) } }
                }
            }
        }
        (and_more(report.actions.len(), "stis_history"))
    }
}

fn training(report: &Report) -> Markup {
    let curve = |values: &[f64], title: &str, caption: &str| {
        let points: Vec<Point> = (1..).map(f64::from).zip(values.iter().copied()).collect();
        let x = Axis { title: "Round", label: &number, covers: &[0.0] };
        let y = Axis { title, label: &number, covers: &[0.0] };
        figure(Chart { line: &points, dots: &points, ..Chart::default() }.draw(x, y), caption)
    };
    html! {
        div.columns {
            (curve(&report.losses, "Loss", "The benefit network, on its training samples."))
            (curve(&report.rewards, "Reward", "The policy, on test mixes: five rounds on cost, then five on latency."))
        }
    }
}

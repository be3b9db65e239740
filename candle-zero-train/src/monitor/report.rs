//! `report.html`: one page with no script, made from `metrics.jsonl`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use candle_core::{Error, Result};
use candle_zero::FileSum;
use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::chart::{Chart, Series, short};
use crate::output::metrics::METRICS;
use crate::output::room::size;
use crate::output::{Proof, Sums, failed};
use crate::setup::Setup;
use crate::subject::OWN;

/// The ending also makes minijinja escape every value.
const NAME: &str = "report.html";
const KIND: &str = "report";
/// Is in every page.
const SIGNATURE: &str = "Written by candle-zero";
/// Far more than a page takes.
const MAX_BYTES: u64 = 64 << 20;

/// The titles of the metrics that get a chart, if a run has them.
const OBJECTIVES_CHARTS: [(&str, &str); 7] = [
    ("Reward", "reward"),
    ("Margin of the rewards", "rewards/margins"),
    ("Margin of the scores", "margin"),
    ("Share of pairs in the right order", "rewards/accuracies"),
    ("Share of pairs in the right order", "accuracy"),
    ("Divergence from the reference", "kl"),
    ("Tokens of a completion", "completions/mean_length"),
];

#[derive(Deserialize)]
struct Line {
    step: u64,
    loss: Option<f64>,
    eval_loss: Option<f64>,
    grad_norm: Option<f64>,
    learning_rate: Option<f64>,
    tokens_per_s: Option<f64>,
    peak_bytes: Option<u64>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// All steps so far, also those before a resume.
fn read(path: &Path) -> std::io::Result<Vec<Line>> {
    BufReader::new(File::open(path)?).lines().map(|line| Ok(serde_json::from_str(&line?)?)).collect()
}

pub(super) fn write(setup: &Setup, settings: &Map<String, Value>) -> Result<()> {
    let folder = &setup.output;
    let lines = read(&folder.join(METRICS)).map_err(|error| failed(&folder.join(NAME), error))?;
    let page = render(setup, settings, &lines).map_err(Error::wrap)?;

    // The page before this one stays listed, in case the run is killed before this one has its name.
    let listed: [Sums; 2] = folder.manifest(KIND).unwrap_or_default();
    let proof = Proof::Listed(&[&listed[0], &listed[1]]);
    let name = folder.first_name(KIND, ".html", is_a_report);
    let sums = |sum: Option<FileSum>| Sums::from_iter(sum.map(|sum| (name.clone(), sum)));
    let (draft, is_ours) = (folder.draft(NAME, page.as_bytes())?, folder.is_ours(&name, proof));
    let before = is_ours.then(|| FileSum::of(&folder.join(&name))).transpose()?;
    folder.write_manifest(KIND, &[sums(before), sums(Some(FileSum::of(&draft)?))])?;
    if name != NAME && !is_ours {
        tracing::warn!("the report is {}: {NAME} is somebody else's", folder.join(&name).display());
    }
    folder.install(&draft, &name, proof)
}

/// Whether a run wrote it, even if it has been edited since. It then gives up its name; any other file keeps it.
fn is_a_report(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() < MAX_BYTES)
        && std::fs::read_to_string(path).is_ok_and(|page| page.contains(SIGNATURE))
}

fn render(
    setup: &Setup,
    settings: &Map<String, Value>,
    lines: &[Line],
) -> std::result::Result<String, minijinja::Error> {
    let series = |field: fn(&Line) -> Option<f64>| -> Series {
        lines.iter().filter_map(|line| Some((line.step as f64, field(line)?))).collect()
    };
    let (loss, eval_loss) = (series(|line| line.loss), series(|line| line.eval_loss));
    let throughput = series(|line| line.tokens_per_s);
    let steps = lines.last().map_or(0, |line| line.step);
    let chart = |series: &[&Series], from_zero| Chart::new(series, steps as f64, from_zero);
    let (speed, median_speed) = match setup.subject.implementation_name() {
        OWN => ("Targets a second", "targets a second, median"),
        _ => ("Tokens a second", "tokens a second, median"),
    };
    let charts = [
        ("Loss", chart(&[&loss, &eval_loss], false)),
        ("Learning rate", chart(&[&series(|line| line.learning_rate)], true)),
        (speed, chart(&[&throughput], true)),
        ("Gradient norm, before clipping", chart(&[&series(|line| line.grad_norm)], true)),
    ];
    let named = |name: &str| -> Series {
        lines.iter().filter_map(|line| Some((line.step as f64, line.others.get(name)?.as_f64()?))).collect()
    };
    let of_objective = OBJECTIVES_CHARTS.into_iter().filter(|(_, name)| !named(name).is_empty());
    let of_objective =
        of_objective.map(|(title, name)| (title, chart(&[&named(name), &named(&format!("eval_{name}"))], false)));
    let charts = Vec::from_iter(charts.into_iter().chain(of_objective));
    let mut speeds: Vec<f64> = throughput.iter().map(|point| point.1.round()).collect();
    speeds.sort_by(f64::total_cmp);
    let figures = [
        ("first loss", loss.first().map(|point| short(point.1))),
        ("last loss", loss.last().map(|point| short(point.1))),
        ("last evaluation loss", eval_loss.last().map(|point| short(point.1))),
        (median_speed, speeds.get(speeds.len() / 2).copied().map(short)),
        ("peak memory", lines.iter().filter_map(|line| line.peak_bytes).max().map(size)),
    ];
    let evaluated = lines.iter().rfind(|line| line.eval_loss.is_some()).into_iter().flat_map(|line| &line.others);
    let scores = evaluated.filter_map(|(name, score)| {
        Some((format!("last evaluation {}", name.strip_prefix("eval_")?), score.as_f64().map(short)))
    });
    let figures: Vec<_> = figures.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(scores).collect();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let rows = |block: &Map<String, Value>| -> Vec<_> {
        let shown = block.iter().filter(|(_, value)| !value.is_null() && !value.is_object());
        shown.map(|(name, value)| (name.clone(), text(value))).collect()
    };
    let blocks = settings.iter().filter_map(|(name, value)| Some((name.as_str(), rows(value.as_object()?))));
    let settings: Vec<_> = [("Settings", rows(settings))].into_iter().chain(blocks).collect();

    let mut environment = Environment::new();
    environment.add_filter("size", size);
    let variables = context! {
        model => setup.config.model.as_str(),
        version => env!("CARGO_PKG_VERSION"),
        steps,
        total_steps => setup.total_steps,
        figures => Serde(&figures),
        charts => Serde(&charts),
        memory => Serde(&setup.opened.planner.estimate(&setup.config.settings())),
        settings => Serde(&settings),
    };
    environment.render_named_str(NAME, include_str!("report.html"), variables)
}

//! The geometry of a chart over steps. The report's template draws it.

use serde::Serialize;

/// Of the plotting area. The template's view box leaves room for the labels around it.
const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 200.0;
/// A longer series is drawn as this many means, in a band from the least to the greatest value behind each.
const MAX_POINTS: usize = 400;

/// Steps in rising order, each with a finite value.
pub(super) type Series = Vec<(f64, f64)>;

#[derive(Serialize)]
pub(super) struct Chart {
    /// Positions with their labels.
    x_ticks: Vec<(String, String)>,
    y_ticks: Vec<(String, String)>,
    curves: Vec<Curve>,
}

/// SVG point lists.
#[derive(Serialize)]
struct Curve {
    line: String,
    band: Option<String>,
    /// Few enough points to mark each.
    is_sparse: bool,
}

impl Chart {
    /// `None` if there is nothing to draw.
    pub fn new(series: &[&Series], last_step: f64, from_zero: bool) -> Option<Self> {
        let values = || series.iter().copied().flatten().map(|&(_, value)| value).chain(from_zero.then_some(0.0));
        series.iter().find(|series| !series.is_empty())?;
        let y = Axis::around(values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max), 0.0);
        let x = Axis { high: last_step, ..Axis::around(0.0, last_step, 1.0) };
        let (to_x, to_y) = (|step| x.share(step) * WIDTH, |value| (1.0 - y.share(value)) * HEIGHT);
        let curve = |series: &&Series| {
            let runs = || series.chunks(series.len().div_ceil(MAX_POINTS).max(1));
            let point = |run: &[(f64, f64)], value: fn(&[(f64, f64)]) -> f64| {
                format!("{:.1},{:.1} ", to_x((run[0].0 + run[run.len() - 1].0) / 2.0), to_y(value(run)))
            };
            let mean = |run: &[(f64, f64)]| run.iter().map(|point| point.1 / run.len() as f64).sum();
            let upper = runs().map(|run| point(run, |run| run.iter().fold(f64::MIN, |most, point| most.max(point.1))));
            let lower =
                runs().map(|run| point(run, |run| run.iter().fold(f64::MAX, |least, point| least.min(point.1))));
            Curve {
                line: runs().map(|run| point(run, mean)).collect(),
                band: (series.len() > MAX_POINTS).then(|| upper.chain(lower.rev()).collect()),
                is_sparse: series.len() <= 40,
            }
        };
        Some(Self { x_ticks: x.ticks(to_x), y_ticks: y.ticks(to_y), curves: series.iter().map(curve).collect() })
    }
}

struct Axis {
    low: f64,
    high: f64,
    interval: f64,
}

impl Axis {
    /// With about five ticks at round numbers, at least `least_interval` apart.
    fn around(low: f64, high: f64, least_interval: f64) -> Self {
        let span = (high - low).max(high.abs() * 1e-3);
        let rough = (if span.is_normal() { span / 5.0 } else { 0.2 }).max(least_interval);
        let power = 10f64.powf(rough.log10().floor());
        let interval = power * [1.0, 2.0, 5.0].into_iter().find(|digit| digit * power >= rough).unwrap_or(10.0);
        let low = (low / interval).floor() * interval;
        Self { low, high: ((high / interval).ceil() * interval).max(low + interval), interval }
    }

    fn share(&self, value: f64) -> f64 {
        (value - self.low) / (self.high - self.low)
    }

    fn ticks(&self, position: impl Fn(f64) -> f64) -> Vec<(String, String)> {
        let values = (0..10).map(|index| self.low + f64::from(index) * self.interval);
        let within = values.filter(|&value| self.share(value) < 1.001);
        within.map(|value| (format!("{:.1}", position(value)), short(value))).collect()
    }
}

/// To five digits.
pub(super) fn short(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-2..1e7).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_has_few_points_and_keeps_its_spike() {
        let series = (1..=100_000).map(|step| (f64::from(step), if step == 61_234 { 10.0 } else { 2.0 })).collect();
        let chart = Chart::new(&[&series], 1e5, true).unwrap();
        let labels = |ticks: &[(String, String)]| ticks.iter().map(|tick| &tick.1[..]).collect::<Vec<_>>().join(" ");
        assert_eq!(labels(&chart.x_ticks), "0 20000 40000 60000 80000 100000");
        assert_eq!(labels(&chart.y_ticks), "0 2 4 6 8 10");
        let Curve { line, band, .. } = &chart.curves[0];
        assert_eq!(line.split_whitespace().count(), MAX_POINTS);
        assert_eq!(band.as_ref().unwrap().matches(",0.0 ").count(), 1);
    }

    #[test]
    fn flat_and_huge_series_stay_inside_the_chart() {
        for values in [[0.0, 0.0], [5e-5, 5e-5], [1.0, 3e38], [-2.0, -2.0]] {
            let chart = Chart::new(&[&vec![(1.0, values[0]), (2.0, values[1])]], 2.0, false).unwrap();
            for point in chart.curves[0].line.split_whitespace() {
                let y: f64 = point.split_once(',').unwrap().1.parse().unwrap();
                assert!((0.0..=HEIGHT).contains(&y), "{values:?}: {point}");
            }
        }
    }
}

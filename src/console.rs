//! Standard error: notices and the progress bar. Results go to standard output.

use std::fmt::{Debug, Display};
use std::io::{ErrorKind, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use candle_zero_train::{BestMetric, Metrics};
use indicatif::{HumanBytes, HumanDuration, MultiProgress, ProgressBar, ProgressStyle};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static MUTED: AtomicBool = AtomicBool::new(false);

/// Without a terminal, progress is a line at most this often.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// Known by its text, which is all that ranks pass on of an error.
pub const NO_READER: &str = "standard output was closed";

struct Notices;

impl<S: Subscriber> Layer<S> for Notices {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let prefix = if *event.metadata().level() <= Level::WARN { "note: " } else { "" };
        if !MUTED.load(Ordering::Relaxed) {
            event.record(&mut |_: &Field, text: &dyn Debug| say(&format!("{prefix}{text:?}")));
        }
    }
}

pub fn start() {
    tracing_subscriber::registry().with(Notices).with(Targets::new().with_target("candle_zero", Level::INFO)).init();
}

/// The processes of one run would each say the same.
pub fn mute(muted: bool) {
    MUTED.store(muted, Ordering::Relaxed);
}

/// A closed standard error is no reason to lose a run, so failures to write are ignored.
fn say(line: &str) {
    BARS.suspend(|| _ = writeln!(std::io::stderr(), "{line}"));
}

pub fn report_error(message: &str) {
    say(&format!("error: {message}"));
}

pub fn print_result(text: impl Display) -> candle_core::Result<()> {
    print_part(format_args!("{text}\n"))
}

/// Shows it at once, though its line goes on.
pub fn print_part(text: impl Display) -> candle_core::Result<()> {
    if MUTED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let mut out = std::io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => candle_core::Error::msg(NO_READER),
        _ => candle_core::Error::Msg(format!("cannot write to standard output: {error}")),
    })
}

pub struct Progress {
    bar: ProgressBar,
    total: u64,
    /// The name of the score that chooses the best model, if the line would not show it anyway.
    score: Option<&'static str>,
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new(total: u64, best_by: Option<BestMetric>) -> Self {
        let score = best_by.filter(|own| *own != BestMetric::Accuracy).map(BestMetric::name);
        let style =
            ProgressStyle::with_template("{bar:20} {pos}/{len}  {wide_msg}").unwrap_or(ProgressStyle::default_bar());
        Self { bar: BARS.add(ProgressBar::new(total).with_style(style)), total, score, last_line: None }
    }

    pub fn show(&mut self, metrics: &Metrics) {
        let is_resumed = self.bar.position() + 1 < metrics.step;
        self.bar.set_position(metrics.step);
        if is_resumed {
            // The steps before the checkpoint took none of this run's time.
            self.bar.reset_eta();
        }
        let status = [
            Some(metrics.loss.map_or("no loss".to_owned(), |loss| format!("loss {loss:.4}"))),
            metrics.scores.get("reward").map(|reward| format!("reward {reward:.4}")),
            Some(format!("{:.0} tokens/s", metrics.tokens_per_s)),
            metrics.peak_bytes.map(|bytes| HumanBytes(bytes).to_string()),
            (metrics.step < self.total && !is_resumed).then(|| format!("{} left", HumanDuration(self.bar.eta()))),
            metrics.eval_loss.map(|loss| format!("eval loss {loss:.4}")),
            metrics.eval_accuracy.map(|share| format!("accuracy {share:.4}")),
            self.score.and_then(|name| Some(format!("eval {name} {:.4}", metrics.eval_scores.get(name)?))),
        ];
        let status = status.into_iter().flatten().collect::<Vec<_>>().join("  ");
        let is_due = metrics.step == self.total || self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL);
        if metrics.eval_loss.is_some() || (self.bar.is_hidden() && is_due) {
            say(&format!("step {}/{}  {status}", metrics.step, self.total));
            self.last_line = Some(Instant::now());
        }
        self.bar.set_message(status);
    }
}

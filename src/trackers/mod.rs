//! Sends a run's settings and metrics to where a team looks at them.
//!
//! A thread for each tracker does all the asking, and the run only ever adds to its queue. So one that is down costs a
//! notice.

mod mlflow;
mod wandb;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant, SystemTime};

use candle_core::Result;
use candle_zero_train::{Metrics, TrainConfig};
use serde_json::{Map, Value};

/// The values of `--report-to`.
pub const NAMES: [&str; 4] = ["mlflow", "wandb", "tensorboard", "none"];
/// What a finished run waits for the rest to be sent.
const FAREWELL: Duration = Duration::from_secs(3);

/// What a tracker is told first.
struct Run {
    name: String,
    /// A resumed run keeps the time of its first start, to the nanosecond.
    started: SystemTime,
    /// Those that are set, and are no objects.
    settings: Map<String, Value>,
}

impl Run {
    /// By which a resumed run finds its record.
    fn identity(&self) -> String {
        since_1970(self.started).as_nanos().to_string()
    }
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

#[derive(Clone)]
enum Event {
    Step {
        number: u64,
        at: SystemTime,
        numbers: Map<String, Value>,
    },
    /// With [`Tracking::has_finished`].
    End(Option<bool>),
}

/// Those that are asked for, and can be used.
pub struct Trackers {
    mlflow: Option<mlflow::Server>,
    wandb: bool,
    run_name: Option<String>,
}

impl Trackers {
    pub fn check(names: &[String], run_name: Option<&str>) -> Result<Self> {
        let has = |wanted| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
        let (mlflow, wandb) = (has("mlflow").then(mlflow::Server::of_environment).transpose()?, has("wandb"));
        wandb.then(wandb::check).transpose()?;
        if run_name.is_some() && mlflow.is_none() && !wandb {
            tracing::warn!("--run-name has no effect without --report-to mlflow or wandb");
        }
        Ok(Self { mlflow, wandb, run_name: run_name.map(str::to_owned) })
    }

    pub fn start(&self, config: &TrainConfig, settings: &Map<String, Value>) -> Result<Tracking> {
        let folder = config.output_dir.file_name().unwrap_or_default().to_string_lossy();
        let run = || Run {
            name: self.run_name.clone().unwrap_or(folder.to_string()),
            started: config.data_options.time.unwrap_or_else(SystemTime::now),
            settings: settings
                .clone()
                .into_iter()
                .filter(|(_, value)| !value.is_null() && !value.is_object())
                .collect(),
        };
        let mut all = Tracking { threads: Vec::new(), has_finished: None };
        if let Some(server) = &self.mlflow {
            all.spawn("MLflow", server.clone().reporter(run())?)?;
        }
        if self.wandb {
            let run = run();
            all.spawn("Weights & Biases", move |queue| wandb::report(&run, queue))?;
        }
        Ok(all)
    }
}

pub struct Tracking {
    /// Each one's name, its queue, and what ends with it.
    threads: Vec<(&'static str, Sender<Event>, Receiver<()>)>,
    /// What the trackers are told when this is dropped: that the run has finished, was stopped, or has failed.
    pub has_finished: Option<bool>,
}

impl Tracking {
    fn spawn(&mut self, name: &'static str, report: impl FnOnce(&Receiver<Event>) + Send + 'static) -> Result<()> {
        let ((events, queue), (running, ended)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            report(&queue);
            drop(running);
        })?;
        self.threads.push((name, events, ended));
        Ok(())
    }

    fn send(&self, event: &Event) {
        self.threads.iter().for_each(|(_, events, _)| _ = events.send(event.clone()));
    }

    pub fn record(&self, metrics: &Metrics) {
        let Ok(Value::Object(mut numbers)) = serde_json::to_value(metrics) else { return };
        numbers.retain(|name, own| own.is_number() && name != "step");
        self.send(&Event::Step { number: metrics.step, at: SystemTime::now(), numbers });
    }
}

impl Drop for Tracking {
    fn drop(&mut self) {
        self.send(&Event::End(self.has_finished));
        let deadline = Instant::now() + FAREWELL;
        for (name, _, ended) in &self.threads {
            if ended.recv_timeout(deadline.saturating_duration_since(Instant::now())) == Err(RecvTimeoutError::Timeout)
            {
                tracing::warn!("{name} may lack the last steps, since it has not answered: metrics.jsonl has them all");
            }
        }
    }
}

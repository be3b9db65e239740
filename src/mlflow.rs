//! Sends a run's settings and metrics to an MLflow server, through its REST API.
//!
//! A thread does all the asking, and the run only ever adds to its queue. So a server that is down costs a notice.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime};

use candle_core::{Result, bail};
use candle_zero_train::{Metrics, TrainConfig};
use reqwest::{Client, Url};
use serde_json::{Map, Value, json};

/// The API's limits for one request, and for one value.
const MOST_METRICS: usize = 1000;
const MOST_SETTINGS: usize = 100;
const LONGEST_VALUE: usize = 500;
/// Of the metrics that wait for a server, older ones than so many are dropped.
const MOST_WAITING: usize = 1 << 18;
const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(5);
/// What a finished run waits for the rest to be sent.
const FAREWELL: Duration = Duration::from_secs(3);
/// The tag by which a resumed run finds its record.
const IDENTITY: &str = "candle_zero_run";

/// Where to send them, from MLflow's own variables.
#[derive(Clone)]
pub struct Server(Url);

impl Server {
    pub fn of_environment() -> Result<Self> {
        let address =
            variable("MLFLOW_TRACKING_URI").and_then(|own| Url::parse(&format!("{}/", own.trim_end_matches('/'))).ok());
        match address.filter(|own| ["http", "https"].contains(&own.scheme())) {
            Some(address) => Ok(Self(address)),
            None => bail!(
                "--report-to mlflow needs the server's address in MLFLOW_TRACKING_URI, such as http://localhost:5000"
            ),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|own| !own.is_empty())
}

fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

fn milliseconds(time: SystemTime) -> u64 {
    since_1970(time).as_millis() as u64
}

enum Event {
    Metric(Value),
    End(&'static str),
}

pub struct Tracker {
    events: Sender<Event>,
    /// Ends with the thread.
    ended: Receiver<()>,
    /// What the server is told when this is dropped.
    pub status: &'static str,
}

impl Tracker {
    pub fn start(
        server: Server,
        name: Option<&str>,
        config: &TrainConfig,
        settings: &Map<String, Value>,
    ) -> Result<Self> {
        let folder = config.output_dir.file_name().unwrap_or_default().to_string_lossy();
        let plain = settings.iter().filter(|(_, value)| !value.is_null() && !value.is_object());
        let shown = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
                .chars()
                .take(LONGEST_VALUE)
                .collect::<String>()
        };
        let record = Record {
            client: Client::builder().timeout(TIMEOUT).build().map_err(candle_core::Error::wrap)?,
            server,
            name: name.map_or(folder.into_owned(), str::to_owned),
            started: config.data_options.time.unwrap_or_else(SystemTime::now),
            settings: plain.map(|(key, value)| json!({ "key": key, "value": shown(value) })).collect(),
            id: None,
        };
        let ((events, queue), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("MLflow".to_owned()).spawn(move || {
            record.serve(&runtime, &queue);
            drop(running);
        })?;
        Ok(Self { events, ended, status: "FAILED" })
    }

    pub fn record(&self, metrics: &Metrics) {
        let (fields, now) = (serde_json::to_value(metrics).unwrap_or_default(), milliseconds(SystemTime::now()));
        // The server refuses a whole request for one name with other characters.
        let allowed = |own: char| if own.is_alphanumeric() || "_-./".contains(own) { own } else { '_' };
        for (name, value) in
            fields.as_object().into_iter().flatten().filter(|(name, own)| own.is_number() && *name != "step")
        {
            let key: String = name.chars().map(allowed).collect();
            _ = self
                .events
                .send(Event::Metric(json!({ "key": key, "value": value, "timestamp": now, "step": metrics.step })));
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        _ = self.events.send(Event::End(self.status));
        if self.ended.recv_timeout(FAREWELL) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("MLflow may lack the last steps, since it has not answered: metrics.jsonl has them all");
        }
    }
}

/// The server's record of the run.
struct Record {
    client: Client,
    server: Server,
    name: String,
    /// A resumed run keeps the time of its first start, to the nanosecond.
    started: SystemTime,
    /// Those that it has yet to get.
    settings: Vec<Value>,
    id: Option<Value>,
}

/// Without the address and the server's words, which could hold secrets.
type Asked<T> = std::result::Result<T, String>;

impl Record {
    fn serve(mut self, runtime: &tokio::runtime::Runtime, queue: &Receiver<Event>) {
        let (mut waiting, mut status, mut has_warned) = (VecDeque::new(), None, false);
        let mut next_try = std::time::Instant::now();
        while status.is_none() {
            for event in queue.recv_timeout(PAUSE).into_iter().chain(queue.try_iter()) {
                match event {
                    Event::Metric(own) => waiting.push_back(own),
                    Event::End(own) => status = Some(own),
                }
            }
            waiting.drain(..waiting.len().saturating_sub(MOST_WAITING));
            if status.is_none() && next_try > std::time::Instant::now() {
                continue;
            }
            if let Err(reason) = runtime.block_on(self.send(&mut waiting, status)) {
                next_try = std::time::Instant::now() + PAUSE;
                if status.is_some() {
                    tracing::warn!("MLflow lacks a part of the run, since {reason}: metrics.jsonl has it all");
                } else if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("MLflow gets the metrics later, since {reason}; the run is not affected");
                }
            }
        }
    }

    async fn send(&mut self, waiting: &mut VecDeque<Value>, status: Option<&str>) -> Asked<()> {
        if self.id.is_none() {
            self.id = Some(self.open().await?);
        }
        while !self.settings.is_empty() {
            let count = self.settings.len().min(MOST_SETTINGS);
            self.ask("runs/log-batch", json!({ "run_id": self.id, "params": self.settings[..count] })).await?;
            self.settings.drain(..count);
        }
        while !waiting.is_empty() {
            let some = Vec::from_iter(waiting.iter().take(MOST_METRICS));
            self.ask("runs/log-batch", json!({ "run_id": self.id, "metrics": some })).await?;
            waiting.drain(..waiting.len().min(MOST_METRICS));
        }
        let Some(status) = status else { return Ok(()) };
        self.ask(
            "runs/update",
            json!({ "run_id": self.id, "status": status, "end_time": milliseconds(SystemTime::now()) }),
        )
        .await
        .map(drop)
    }

    /// Finds the run, or makes it.
    async fn open(&mut self) -> Asked<Value> {
        let experiment = match variable("MLFLOW_EXPERIMENT_NAME") {
            None => json!("0"),
            Some(name) => match self.ask("experiments/get-by-name", json!({ "experiment_name": name })).await {
                Ok(found) => found["experiment"]["experiment_id"].clone(),
                Err(_) => self.ask("experiments/create", json!({ "name": name })).await?["experiment_id"].clone(),
            },
        };
        let identity = since_1970(self.started).as_nanos().to_string();
        let filter = format!("tags.{IDENTITY} = '{identity}'");
        let found = self.ask("runs/search", json!({ "experiment_ids": [experiment], "filter": filter })).await?;
        let (earlier, tags) = (&found["runs"][0], [json!({ "key": IDENTITY, "value": identity })]);
        if earlier.is_null() {
            let started = milliseconds(self.started);
            let run =
                json!({ "experiment_id": experiment, "run_name": self.name, "start_time": started, "tags": tags });
            return Ok(self.ask("runs/create", run).await?["run"]["info"]["run_id"].clone());
        }
        // A setting cannot be changed there, so it stays that of the first start.
        let known = earlier["data"]["params"].as_array().map_or(&[][..], Vec::as_slice);
        self.settings.retain(|own| known.iter().all(|known| known["key"] != own["key"]));
        self.ask("runs/update", json!({ "run_id": earlier["info"]["run_id"], "status": "RUNNING" })).await?;
        Ok(earlier["info"]["run_id"].clone())
    }

    /// The API takes the `fields` of what only reads as a query, and others as JSON.
    async fn ask(&self, path: &str, fields: Value) -> Asked<Value> {
        let address = self.server.0.join(&format!("api/2.0/mlflow/{path}")).map_err(|error| error.to_string())?;
        let request = if path.contains("/get-") {
            self.client.get(address).query(&fields)
        } else {
            self.client.post(address).json(&fields)
        };
        let request = match (variable("MLFLOW_TRACKING_USERNAME"), variable("MLFLOW_TRACKING_TOKEN")) {
            (Some(user), _) => request.basic_auth(user, variable("MLFLOW_TRACKING_PASSWORD")),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        };
        let answer = request.send().await.map_err(|_| "the server cannot be reached".to_owned())?;
        match answer.status() {
            status if status.is_success() => {
                answer.json().await.map_err(|_| "the server's answer is not MLflow's".to_owned())
            }
            status => Err(format!("the server answers {path} with the status {}", status.as_u16())),
        }
    }
}

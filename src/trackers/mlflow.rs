//! MLflow, through its REST API.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::{Duration, SystemTime};

use candle_core::{Result, bail};
use reqwest::{Client, Url};
use serde_json::{Value, json};

use super::{Event, Run, since_1970};

/// The API's limits for one request, and for one value.
const MOST_METRICS: usize = 1000;
const MOST_SETTINGS: usize = 100;
const LONGEST_VALUE: usize = 500;
/// Of the metrics that wait for a server, older ones than so many are dropped.
const MOST_WAITING: usize = 1 << 18;
const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_secs(5);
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

    /// What a thread is to do with its queue.
    pub(super) fn reporter(self, run: Run) -> Result<impl FnOnce(&Receiver<Event>)> {
        let shown = |value: &Value| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            text.chars().take(LONGEST_VALUE).collect::<String>()
        };
        let record = Record {
            client: Client::builder().timeout(TIMEOUT).build().map_err(candle_core::Error::wrap)?,
            server: self,
            settings: run.settings.iter().map(|(key, value)| json!({ "key": key, "value": shown(value) })).collect(),
            run,
            id: None,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(move |queue: &Receiver<Event>| record.serve(&runtime, queue))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|own| !own.is_empty())
}

fn milliseconds(time: SystemTime) -> u64 {
    since_1970(time).as_millis() as u64
}

/// The server refuses a whole request for one name with other characters.
fn allowed(name: &str) -> String {
    name.chars().map(|own| if own.is_alphanumeric() || "_-./".contains(own) { own } else { '_' }).collect()
}

/// The server's record of the run.
struct Record {
    client: Client,
    server: Server,
    run: Run,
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
                    Event::Step { number, at, numbers } => waiting.extend(numbers.iter().map(|(name, value)| {
                        json!({ "key": allowed(name), "value": value, "timestamp": milliseconds(at), "step": number })
                    })),
                    Event::End(Some(true)) => status = Some("FINISHED"),
                    Event::End(Some(false)) => status = Some("KILLED"),
                    Event::End(None) => status = Some("FAILED"),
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
        let identity = self.run.identity();
        let filter = format!("tags.{IDENTITY} = '{identity}'");
        let found = self.ask("runs/search", json!({ "experiment_ids": [experiment], "filter": filter })).await?;
        let (earlier, tags) = (&found["runs"][0], [json!({ "key": IDENTITY, "value": identity })]);
        if earlier.is_null() {
            let started = milliseconds(self.run.started);
            let run =
                json!({ "experiment_id": experiment, "run_name": self.run.name, "start_time": started, "tags": tags });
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

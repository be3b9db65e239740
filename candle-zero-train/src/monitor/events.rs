//! TensorBoard's event files: protocol buffers, each between checksums.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use candle_core::{Error, Result};
use prost::Message;

use crate::Metrics;
use crate::output::failed;

/// The part of TensorBoard's `Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, or a 0 would be left out and the value would have no kind.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// Makes TensorBoard forget what earlier files say of this step and later ones, which a resumed run does again.
const START: SessionLog = SessionLog { status: 1 };

/// The events of one start or resume.
pub(super) struct Events {
    file: File,
    path: PathBuf,
}

impl Events {
    pub fn create(folder: &Path, first_step: u64) -> Result<Self> {
        // TensorBoard reads a folder's files in the order of their names.
        let now = now();
        let path = folder.join(format!("events.out.tfevents.{:010}.{:09}", now.as_secs(), now.subsec_nanos()));
        let file = std::fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let mut events = Self { file: file.map_err(|error| failed(&path, error))?, path };
        events.write(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() })?;
        events.write(Event { step: first_step, session_log: Some(START), ..Event::default() })?;
        Ok(events)
    }

    /// Every number of the step, under transformers' tags.
    pub fn record(&mut self, metrics: &Metrics) -> Result<()> {
        let fields = serde_json::to_value(metrics).map_err(Error::wrap)?;
        let scalar = |(name, value): (&String, &serde_json::Value)| {
            let tag = name.strip_prefix("eval_").map_or(format!("train/{name}"), |name| format!("eval/{name}"));
            value.as_f64().filter(|_| name != "step").map(|value| Scalar { tag, simple_value: Some(value as f32) })
        };
        let values = fields.as_object().into_iter().flatten().filter_map(scalar).collect();
        self.write(Event { step: metrics.step, summary: Some(Summary { values }), ..Event::default() })
    }

    fn write(&mut self, event: Event) -> Result<()> {
        let data = Event { wall_time: now().as_secs_f64(), ..event }.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        let record = [&len[..], &checksum(&len), &data, &checksum(&data)].concat();
        self.file.write_all(&record).map_err(|error| failed(&self.path, error))
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The record format's "masked" CRC.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

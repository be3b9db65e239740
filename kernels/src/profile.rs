//! Times what one rank's thread does, by the device's clock.
//!
//! On CUDA a span is a pair of events in a stream, so recording does not make the host wait.

use std::cell::RefCell;
use std::time::Instant;

use candle_core::{Device, Result};
#[cfg(feature = "cuda")]
use {
    candle_core::cuda::WrapErr,
    candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys::CUevent_flags},
};

/// What a span's time is spent on. Phases, units and ops nest in this order, and share a lane with the waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Forward, backward or update.
    Phase,
    /// One unit's forward or backward.
    Unit,
    /// A kernel.
    Op,
    /// In place of a kernel, a wait for a collective, a copy or the host's update.
    Wait,
    /// A collective, from its start to its end.
    Collective,
    /// A copy between the device and the host or the disk, or the host's update.
    Copy,
}

/// A finished span.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timed {
    /// What kind of work it was.
    pub kind: Kind,
    /// Which work.
    pub name: String,
    /// Seconds from the start of the recording to its start and its end.
    pub seconds: std::ops::Range<f64>,
}

enum Mark {
    Host(Instant),
    #[cfg(feature = "cuda")]
    Gpu(CudaEvent),
}

impl Mark {
    fn now(device: &Device) -> Result<Self> {
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => Self::in_stream(&device.cuda_stream()),
            _ => Ok(Self::Host(Instant::now())),
        }
    }

    #[cfg(feature = "cuda")]
    fn in_stream(stream: &CudaStream) -> Result<Self> {
        stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).w().map(Self::Gpu)
    }

    fn seconds_since(&self, origin: &Self) -> Result<f64> {
        match (origin, self) {
            (Self::Host(origin), Self::Host(now)) => Ok((*now - *origin).as_secs_f64()),
            #[cfg(feature = "cuda")]
            (Self::Gpu(origin), Self::Gpu(now)) => Ok(f64::from(origin.elapsed_ms(now).w()?) / 1e3),
            #[cfg(feature = "cuda")]
            _ => candle_core::bail!("a profile covers one device"),
        }
    }
}

struct Recorder {
    device: Device,
    started: Instant,
    from_host: Vec<Timed>,
    spans: Vec<(Kind, String, Result<Mark>, Result<Mark>)>,
}

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

/// Runs `work`, waits for the device, and returns the spans that ended meanwhile, outer ones before inner ones.
pub fn record<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Timed>)> {
    // With the device idle, its clock and the host's start together.
    device.synchronize()?;
    let (origin, started) = (Mark::now(device)?, Instant::now());
    RECORDER.set(Some(Recorder { device: device.clone(), started, from_host: Vec::new(), spans: Vec::new() }));
    let result = work();
    let (spans, from_host) = RECORDER.take().map(|recorder| (recorder.spans, recorder.from_host)).unwrap_or_default();
    let result = result?;
    let timed = |(kind, name, start, end): (Kind, String, Result<Mark>, Result<Mark>)| {
        Ok(Timed { kind, name, seconds: start?.seconds_since(&origin)?..end?.seconds_since(&origin)? })
    };
    // An outer span ends after its inner ones, so reversed it stays ahead of one that starts at the same time.
    let mut spans = spans.into_iter().rev().map(timed).collect::<Result<Vec<_>>>()?;
    spans.extend(from_host);
    spans.sort_by(|a, b| a.seconds.start.total_cmp(&b.seconds.start));
    Ok((result, spans))
}

/// A thread's recording, if it has one, on its way to a thread that goes on with the work.
#[derive(Default)]
pub struct Recording(Option<Recorder>);

impl Recording {
    /// This thread's.
    pub fn take() -> Self {
        Self(RECORDER.take())
    }

    /// Makes it this thread's.
    pub fn resume(self) {
        RECORDER.set(self.0)
    }
}

/// Whether this thread is being recorded.
pub fn is_recording() -> bool {
    RECORDER.with_borrow(Option::is_some)
}

/// Adds work that another thread did, by the host's clock.
pub fn add_from_host(kind: Kind, name: &str, ran: std::ops::Range<Instant>) {
    RECORDER.with_borrow_mut(|recorder| {
        if let Some(Recorder { started, from_host, .. }) = recorder {
            let [start, end] = [ran.start, ran.end].map(|instant| (instant - *started).as_secs_f64());
            from_host.push(Timed { kind, name: name.to_owned(), seconds: start..end });
        }
    });
}

/// Ends when it is dropped.
#[must_use]
pub struct Span(Option<(Kind, String, Result<Mark>)>);

/// Starts a span, if this thread is being recorded.
pub fn span(kind: Kind, name: impl std::fmt::Display) -> Span {
    Span(RECORDER.with_borrow(|recorder| recorder.as_ref().map(|to| (kind, name.to_string(), Mark::now(&to.device)))))
}

pub(crate) fn op(name: &str) -> Span {
    span(Kind::Op, name)
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some((kind, name, start)) = self.0.take() {
            add(kind, name, start, Mark::now);
        }
    }
}

fn add(kind: Kind, name: String, start: Result<Mark>, end: impl FnOnce(&Device) -> Result<Mark>) {
    RECORDER.with_borrow_mut(|recorder| {
        if let Some(recorder) = recorder {
            recorder.spans.push((kind, name, start, end(&recorder.device)));
        }
    });
}

/// Times what `queue` puts into a stream other than the device's own.
#[cfg(feature = "cuda")]
pub fn in_stream<T>(stream: &CudaStream, kind: Kind, name: impl std::fmt::Display, queue: impl FnOnce() -> T) -> T {
    let start = is_recording().then(|| Mark::in_stream(stream));
    let result = queue();
    if let Some(start) = start {
        add(kind, name.to_string(), start, |_| Mark::in_stream(stream));
    }
    result
}

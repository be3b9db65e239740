//! Waits for a request as long as anything happens, which hf-hub would do for ever.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hf_hub::HFResult;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler, UploadEvent};
use tokio::runtime::Runtime;
use tracing::subscriber::NoSubscriber;

use super::HubError;

/// A stall is seen at most this late.
const TICK: Duration = Duration::from_millis(100);

/// What hf-hub has reported of one transfer.
#[derive(Default)]
pub(super) struct Activity {
    events: AtomicU64,
    pub announced_bytes: AtomicU64,
    uploaded_bytes: AtomicU64,
}

impl Activity {
    pub fn has_begun(&self) -> bool {
        self.events.load(Ordering::Relaxed) > 0
    }
}

impl ProgressHandler for Activity {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                self.announced_bytes.store(*total_bytes, Ordering::Relaxed);
            }
            // These come by the clock, even if nothing moves.
            ProgressEvent::Upload(UploadEvent::Progress { bytes_completed, transfer_bytes_completed, .. }) => {
                let done = bytes_completed + transfer_bytes_completed;
                if self.uploaded_bytes.swap(done, Ordering::Relaxed) == done {
                    return;
                }
            }
            _ => {}
        }
        self.events.fetch_add(1, Ordering::Relaxed);
    }
}

pub(super) fn runtime() -> Result<Runtime, HubError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| HubError::Unreachable(error.to_string()))
}

/// `None` if one of the `limits` has passed without `activity`: the first before there was any, and then the second.
pub(super) fn until_silent<T>(
    runtime: &Runtime,
    request: impl Future<Output = HFResult<T>>,
    activity: &Activity,
    limits: [Duration; 2],
) -> Option<Result<T, HubError>> {
    let watched = async {
        let (mut request, mut seen, mut silence) = (pin!(request), 0, Duration::ZERO);
        while silence < limits[usize::from(seen > 0)] {
            if let Ok(result) = tokio::time::timeout(TICK, &mut request).await {
                return Some(result.map_err(HubError::of_client));
            }
            let events = activity.events.load(Ordering::Relaxed);
            silence = if std::mem::replace(&mut seen, events) == events { silence + TICK } else { Duration::ZERO };
        }
        None
    };
    // hf-hub logs addresses, with any credentials that the endpoint has.
    tracing::subscriber::with_default(NoSubscriber::new(), || runtime.block_on(watched))
}

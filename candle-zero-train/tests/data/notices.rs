//! What the library tells its user.

use std::sync::{Arc, Mutex};

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// The result of `work`, and a line for each message of its thread, after its level.
pub fn notices<T>(work: impl FnOnce() -> T) -> (T, String) {
    let notices = Notices::default();
    // tracing decides once, on whichever thread gets there first, whether anyone listens to a call site. It asks
    // every subscriber only while there are several.
    let _second = tracing::Dispatch::new(Notices::default());
    let result = tracing::subscriber::with_default(notices.clone(), work);
    (result, notices.0.lock().unwrap().clone())
}

/// Collects the messages of one thread.
#[derive(Clone, Default)]
struct Notices(Arc<Mutex<String>>);

impl Subscriber for Notices {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }
    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            *self.0.lock().unwrap() += &format!("{} {value:?}\n", event.metadata().level());
        });
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

//! The watchdog's thread in a rank that is a process.
//!
//! Every rank has a line to rank 0, apart from its collectives. A healthy run sends nothing. A rank that waits long
//! says what for, so rank 0 can tell who is missing or has gone another way; and a failure goes to all ranks with its
//! cause. The thread calls neither CUDA nor MPI, so that it goes on when they hang.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use candle_core::Result;
use parking_lot::Mutex;

use super::watchdog::did_not_come;
use super::{Call, SAME_ORDER, Watchdog};

const TICK: Duration = Duration::from_millis(50);
/// A longer tick means that the process was suspended, perhaps with all of its job. That is not waiting.
const LONGEST_TICK: Duration = Duration::from_secs(1);
/// A rank may end while the others finish their last collective. This is how long they get.
const LAST_COLLECTIVE: Duration = Duration::from_secs(5);
/// The label of a rank that has finished, and waits for the others to do so.
pub(super) const END: &str = "the end of the run";

#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub(super) enum Note {
    /// To rank 0: the sender's oldest collective, and how long it has been that.
    Waiting(Call, Duration),
    /// Rank 0's answer: why that may be.
    Because(String),
    Failed(String),
}

/// The lines of rank 0 to all others, or of another rank to rank 0.
pub(super) struct Lines {
    /// By sender. `None` is the end of a line.
    pub inbox: mpsc::Receiver<(usize, Option<Note>)>,
    /// A note that cannot be delivered is lost.
    pub send: Box<SendTo>,
}

type SendTo = dyn FnMut(usize, &Note) + Send;

#[derive(Default)]
struct Activity {
    unfinished: VecDeque<Call>,
    has_ended: bool,
}

/// Dropping it sends on a failure that has not been sent yet, and closes the lines.
pub(super) struct Monitor {
    pub watchdog: Watchdog,
    activity: Arc<Mutex<Activity>>,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    pub fn start(rank: usize, size: usize, watchdog: &Watchdog, lines: Lines) -> Result<Self> {
        let (activity, waiting, ended) = Default::default();
        let watch = Watch { rank, size, watchdog: watchdog.clone(), lines, waiting, ended, because: None };
        let watched = Arc::clone(&activity);
        let thread = std::thread::Builder::new().name("watchdog".to_owned()).spawn(move || watch.run(&watched))?;
        Ok(Self { watchdog: watchdog.clone(), activity, thread: Some(thread) })
    }

    /// Notes a collective before it is handed to the transport, which may block.
    pub fn begin(&self, call: Call) {
        self.activity.lock().unfinished.push_back(call);
    }

    /// Notes that the oldest collective has finished.
    pub fn finish(&self) {
        self.activity.lock().unfinished.pop_front();
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.activity.lock().has_ended = true;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Watch {
    rank: usize,
    size: usize,
    watchdog: Watchdog,
    lines: Lines,
    /// What each rank last said that it waits for, and when.
    waiting: BTreeMap<usize, (Call, Instant)>,
    ended: BTreeMap<usize, Instant>,
    /// Rank 0's last answer.
    because: Option<(String, Instant)>,
}

impl Watch {
    fn run(mut self, activity: &Mutex<Activity>) {
        let (mut oldest, mut waited, mut next_report) = (None, Duration::ZERO, Duration::ZERO);
        while self.watchdog.cause().is_none() && !activity.lock().has_ended {
            let tick = Instant::now();
            std::thread::sleep(TICK);
            while let Ok((from, note)) = self.lines.inbox.try_recv() {
                self.receive(from, note);
            }
            let now = activity.lock().unfinished.front().cloned();
            if now != oldest {
                (oldest, waited, next_report) = (now, Duration::ZERO, self.memory() / 5);
            } else if let Some(call) = &oldest {
                waited += tick.elapsed().min(LONGEST_TICK);
                if waited >= next_report {
                    next_report = waited + self.memory() / 5;
                    self.report(call, waited);
                }
                if waited >= self.watchdog.timeout() {
                    self.watchdog.fail(self.watchdog.overdue(self.rank, &call.label, &self.why_waiting()));
                }
            }
        }
        if let Some(cause) = self.watchdog.cause() {
            let (note, others) = (Note::Failed(cause.to_owned()), if self.rank == 0 { 1..self.size } else { 0..1 });
            others.for_each(|other| (self.lines.send)(other, &note));
        }
    }

    /// How long a note holds true. Five are sent in that time.
    fn memory(&self) -> Duration {
        (self.watchdog.timeout() / 2).min(Duration::from_secs(5))
    }

    fn report(&mut self, call: &Call, waited: Duration) {
        if self.rank > 0 {
            (self.lines.send)(0, &Note::Waiting(call.clone(), waited));
        }
        self.judge(self.rank, call.clone(), waited);
    }

    fn receive(&mut self, from: usize, note: Option<Note>) {
        match note {
            None => _ = self.ended.entry(from).or_insert_with(Instant::now),
            Some(Note::Failed(cause)) => _ = self.watchdog.fail(cause),
            Some(Note::Because(why)) => self.because = Some((why, Instant::now())),
            Some(Note::Waiting(call, waited)) => {
                self.judge(from, call, waited);
                let answer = Note::Because(self.why_waiting());
                (self.lines.send)(from, &answer);
            }
        }
    }

    /// Fails the run if what `rank` waits for will never happen.
    fn judge(&mut self, rank: usize, call: Call, waited: Duration) {
        let label = &call.label;
        let gone = self.ended.iter().find(|(_, since)| since.elapsed().min(waited) >= LAST_COLLECTIVE);
        let parted = self.waiting.iter().find(|(_, (other, _))| {
            (other.group, other.number) == (call.group, call.number) && other.history != call.history
        });
        if label == END {
            self.ended.entry(rank).or_insert_with(Instant::now);
        } else if let Some((gone, _)) = gone {
            self.watchdog.fail(format!("rank {gone} has ended or was killed, while rank {rank} waits for {label}"));
        } else if let Some((&other, (theirs, _))) = parted {
            self.watchdog.fail(match Call::compare(&[other, rank], &[&theirs.label, label]) {
                Err(now) => now.to_string(),
                Ok(()) => format!("ranks {other} and {rank} issued different collectives before {label}: {SAME_ORDER}"),
            });
        }
        self.waiting.insert(rank, (call, Instant::now()));
    }

    fn why_waiting(&self) -> String {
        let is_fresh = |heard: &Instant| heard.elapsed() < self.memory();
        if self.rank > 0 {
            let answer = self.because.as_ref().filter(|(_, heard)| is_fresh(heard));
            return answer.map_or("rank 0 does not answer, so it or the link to it is down", |(why, _)| why).to_owned();
        }
        let is_missing = |rank: &usize| !self.waiting.get(rank).is_some_and(|(_, heard)| is_fresh(heard));
        match &(0..self.size).filter(is_missing).collect::<Vec<_>>()[..] {
            [] => format!("all ranks wait, so a link between them is down or they have parted ways; {SAME_ORDER}"),
            missing => did_not_come(missing),
        }
    }
}

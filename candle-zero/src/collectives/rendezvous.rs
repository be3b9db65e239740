//! The processes of a GPU run meet at rank 0, which hears their reports and hands out GPUs and NCCL's id. The
//! connections stay, as the watchdog's lines.
//!
//! Messages are lines of JSON. The job's name keeps out the ranks of other jobs; it is no defence against an attacker.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use candle_core::{Error, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Watchdog;
use super::meeting_point::{MeetingPoint, PROMPT, Source, Ticket, dial, random_name, with_timeouts};
use super::monitor::{Lines, Note};
use super::watchdog::did_not_come;

const START: &str = "the start of the run";
const POLL: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_millis(100);
const LONGEST_MESSAGE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Hello<R> {
    job: String,
    rank: usize,
    size: usize,
    report: R,
}

/// Rank 0's one answer to a rank, when all have come, or why there is none.
type Answer<A> = std::result::Result<A, String>;

/// A report or an answer.
pub(super) trait Message: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Message for T {}

struct Line(BufReader<TcpStream>);

impl Line {
    fn read<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut text = Vec::new();
        self.0.by_ref().take(LONGEST_MESSAGE).read_until(b'\n', &mut text)?;
        serde_json::from_slice(&text).map_err(|_| io::Error::other("what listens there gave no rank's answer"))
    }

    fn write(&self, message: &impl Serialize) -> io::Result<()> {
        write(self.0.get_ref(), message)
    }
}

fn write(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// Returns this rank's answer when all ranks have come. On rank 0, `answer` turns each rank's report into its answer.
///
/// The same ranks may meet again at the same point.
pub(super) fn meet<R: Message, A: Message>(
    point: &MeetingPoint,
    (rank, size): (usize, usize),
    watchdog: &Watchdog,
    report: R,
    answer: impl FnOnce(Vec<R>) -> Result<Vec<A>>,
) -> Result<(A, Lines)> {
    if rank > 0 {
        let (answer, line) = visit(point, (rank, size), watchdog, &report)?;
        return Ok((answer, into_lines([(0, line)].into())?));
    }
    let (listener, ticket) = listen(point)?;
    point.post(Some(&ticket)).map_err(|error| Error::Msg(format!("rank 0 cannot say where it listens: {error}")))?;
    let mut guests = BTreeMap::new();
    let reports = admit(&listener, &ticket.job, size, watchdog, &mut guests);
    let answers = reports.and_then(|others| answer([report].into_iter().chain(others.into_values()).collect()));
    _ = point.post(None);
    drop(listener);
    let answers = answers.map_err(|error| error.to_string());
    // A guest that has left since is missed in the first collective.
    guests.iter().for_each(|(&rank, guest)| _ = guest.write(&answers.as_ref().map(|answers| &answers[rank])));
    Ok((answers.map_err(Error::Msg)?.swap_remove(0), into_lines(guests)?))
}

fn listen(point: &MeetingPoint) -> Result<(TcpListener, Ticket)> {
    let Ticket { port, job } = match &point.source {
        Source::Known(ticket) => ticket.clone(),
        _ => Ticket { port: 0, job: random_name() },
    };
    // Where there is IPv6, its wildcard takes IPv4 too.
    let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = if point.host.is_some() { &everywhere[..] } else { &[Ipv4Addr::LOCALHOST.into()] };
    let addresses: Vec<_> = addresses.iter().map(|&address| SocketAddr::new(address, port)).collect();
    let listener = TcpListener::bind(&addresses[..]).map_err(|error| {
        Error::Msg(format!("rank 0 cannot listen on port {port}: {error}. Set another MASTER_PORT"))
    })?;
    listener.set_nonblocking(true)?;
    let port = listener.local_addr()?.port();
    Ok((listener, Ticket { port, job }))
}

fn admit<R: Message>(
    listener: &TcpListener,
    job: &str,
    size: usize,
    watchdog: &Watchdog,
    guests: &mut BTreeMap<usize, Line>,
) -> Result<BTreeMap<usize, R>> {
    let (started, (arrive, arrivals), mut reports) = (Instant::now(), mpsc::channel(), BTreeMap::new());
    while guests.len() + 1 < size {
        watchdog.check()?;
        if started.elapsed() > watchdog.timeout() {
            let missing: Vec<_> = (1..size).filter(|rank| !guests.contains_key(rank)).collect();
            return Err(watchdog.fail(watchdog.overdue(0, START, &did_not_come(&missing))));
        }
        if let Ok((stream, _)) = listener.accept() {
            // In a thread of its own, so that a caller who says nothing holds nobody up.
            let arrive = arrive.clone();
            std::thread::Builder::new().spawn(move || {
                let mut line = Line(BufReader::new(with_timeouts(stream).ok()?));
                arrive.send((line.read::<Hello<R>>().ok()?, line)).ok()
            })?;
        }
        let Ok((hello, line)) = arrivals.recv_timeout(POLL) else { continue };
        let refusal = match hello.rank {
            _ if hello.job != job => "it belongs to another job, so set another MASTER_PORT".to_owned(),
            _ if hello.size != size => format!("its job has {size} ranks, not {}", hello.size),
            rank if !(1..size).contains(&rank) || guests.contains_key(&rank) => "it has that rank already".to_owned(),
            rank => {
                guests.insert(rank, line);
                reports.insert(rank, hello.report);
                continue;
            }
        };
        _ = line.write(&Answer::<()>::Err(format!("rank {} was turned away by rank 0: {refusal}", hello.rank)));
    }
    Ok(reports)
}

fn visit<A: Message>(
    point: &MeetingPoint,
    (rank, size): (usize, usize),
    watchdog: &Watchdog,
    report: &impl Message,
) -> Result<(A, Line)> {
    let attempt = || {
        let Ticket { port, job } = point.ticket()?;
        let stream = dial(point.host.as_deref().unwrap_or("127.0.0.1"), port)?;
        // Rank 0 has been waiting for longer, and says who is missing when its time is up.
        stream.set_read_timeout(Some(watchdog.timeout().saturating_add(PROMPT)))?;
        let mut line = Line(BufReader::new(stream));
        line.write(&Hello { job, rank, size, report })?;
        io::Result::Ok((line.read::<Answer<A>>()?, line))
    };
    let started = Instant::now();
    loop {
        watchdog.check()?;
        match attempt() {
            Ok((Ok(answer), line)) => return Ok((answer, line)),
            Ok((Err(refusal), _)) => bail!("{refusal}"),
            Err(error) if started.elapsed() > watchdog.timeout() => {
                return Err(watchdog.fail(watchdog.overdue(rank, START, &format!("{} ({error})", did_not_come(&[0])))));
            }
            Err(_) => std::thread::sleep(RETRY),
        }
    }
}

/// Ends its line when dropped, although the thread that reads it has a handle too.
struct Sender(TcpStream);

impl Drop for Sender {
    fn drop(&mut self) {
        _ = self.0.shutdown(Shutdown::Write);
    }
}

fn into_lines(peers: BTreeMap<usize, Line>) -> Result<Lines> {
    let ((deliver, inbox), mut senders) = (mpsc::channel(), BTreeMap::new());
    for (peer, mut line) in peers {
        line.0.get_ref().set_read_timeout(None)?;
        senders.insert(peer, Sender(line.0.get_ref().try_clone()?));
        let deliver = deliver.clone();
        std::thread::Builder::new().name(format!("line to {peer}")).spawn(move || {
            while let Ok(note) = line.read() {
                _ = deliver.send((peer, Some(note)));
            }
            _ = deliver.send((peer, None));
        })?;
    }
    Ok(Lines { inbox, send: Box::new(move |to, note: &Note| _ = write(&senders[&to].0, note)) })
}

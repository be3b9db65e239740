//! Where rank 0 listens for the other GPU ranks, and what tells them from those of another job.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use candle_core::{Result, bail};

use super::Launcher;
use super::launcher::SRUN;

/// Names the file through which the ranks of an `NcclJob` meet.
pub(super) const MEETING_FILE: &str = "CANDLE_ZERO_MEETING_FILE";
/// For one attempt to connect, or one answer that takes no work.
pub(super) const PROMPT: Duration = Duration::from_secs(10);
/// Below the ports that the kernel hands out by itself.
const DERIVED_PORTS: std::ops::Range<u32> = 20_000..29_000;
/// What launchers call a job. All ranks have the same values.
const JOB_VARIABLES: [&str; 3] = ["TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE"];

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Ticket {
    pub port: u16,
    pub job: String,
}

/// How the ranks learn the ticket.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Source {
    /// Each works it out from its environment.
    Known(Ticket),
    /// Rank 0 takes any free port and a random name, and posts them in this file.
    File(PathBuf),
    /// The same, in the store that torchrun runs at `MASTER_ADDR` and `MASTER_PORT`.
    Store(String, u16),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct MeetingPoint {
    /// Rank 0's host, or `None` if all ranks are on this one.
    pub host: Option<String>,
    pub source: Source,
}

pub(super) fn random_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}

impl MeetingPoint {
    pub fn of(launcher: &Launcher) -> Result<Self> {
        let Launcher { name, environment, .. } = launcher;
        if let Some(file) = environment.text(MEETING_FILE) {
            return Ok(Self { host: None, source: Source::File(file.into()) });
        }
        let step = environment.text("SLURM_STEP_NODELIST").filter(|_| *name == SRUN);
        let master = environment.text("MASTER_ADDR").map(str::to_owned).or(step.map(first_host));
        let host = match &master {
            _ if launcher.given.1 == Some(launcher.size) => None,
            None => {
                bail!("{name}'s ranks may be on several hosts: set MASTER_ADDR to the host of rank 0, on all of them")
            }
            master => master.clone(),
        };
        let has_store = environment.text("TORCHELASTIC_USE_AGENT_STORE") == Some("True");
        let source = match (master, environment.number::<std::num::NonZeroU16>("MASTER_PORT")?) {
            (Some(master), Some(port)) if has_store => Source::Store(master, port.get()),
            (_, port) => {
                // Under another launcher, each host may be a step of its own.
                let step = (*name == SRUN).then_some("SLURM_STEP_ID");
                let names = JOB_VARIABLES.into_iter().chain(step).filter_map(|variable| environment.text(variable));
                let job =
                    environment.text("CANDLE_ZERO_JOB").map_or_else(|| names.collect::<Vec<_>>().join(" "), Into::into);
                let derived = DERIVED_PORTS.start + crc32c::crc32c(job.as_bytes()) % DERIVED_PORTS.len() as u32;
                Source::Known(Ticket { port: port.map_or(derived as u16, Into::into), job })
            }
        };
        Ok(Self { host, source })
    }

    /// Makes `ticket` known, or with `None` takes it back, so that a restarted job does not find it.
    pub fn post(&self, ticket: Option<&Ticket>) -> io::Result<()> {
        let text = serde_json::to_vec(&ticket)?;
        match (&self.source, ticket) {
            (Source::Known(_), _) => Ok(()),
            (Source::File(path), Some(_)) => std::fs::File::create_new(path)?.write_all(&text),
            (Source::File(path), None) => std::fs::remove_file(path),
            (Source::Store(host, port), _) => Store::open(host, *port)?.set(&text),
        }
    }

    /// Fails until rank 0 has posted it.
    pub fn ticket(&self) -> io::Result<Ticket> {
        let text = match &self.source {
            Source::Known(ticket) => return Ok(ticket.clone()),
            Source::File(path) => std::fs::read(path).unwrap_or_default(),
            Source::Store(host, port) => Store::open(host, *port)?.get()?,
        };
        serde_json::from_slice(&text).map_err(|_| io::Error::other("it has not said where it listens"))
    }
}

/// Of a Slurm list such as `rack[2-3]node[07,09],spare`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    for part in list.split(']') {
        let (text, numbers) = part.split_once('[').unwrap_or((part, ""));
        if let Some((last, _)) = text.split_once(',') {
            return host + last;
        }
        host.extend([text].into_iter().chain(numbers.split([',', '-']).next()));
    }
    host
}

/// A connection to any of the host's addresses, whose reads and writes time out.
pub(super) fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let connect = || {
        let mut connected = Err(io::Error::other("the name has no address"));
        for address in (host, port).to_socket_addrs()? {
            connected = connected.or_else(|_| TcpStream::connect_timeout(&address, PROMPT));
        }
        connected.and_then(with_timeouts)
    };
    connect().map_err(|error| io::Error::new(error.kind(), format!("port {port} of {host}: {error}")))
}

pub(super) fn with_timeouts(stream: TcpStream) -> io::Result<TcpStream> {
    // On some systems an accepted connection inherits its listener's mode.
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PROMPT))?;
    stream.set_write_timeout(Some(PROMPT)).map(|()| stream)
}

/// One key of PyTorch's `TCPStore`, as it is spoken since version 2.2: a query is a byte, and a string has its length
/// before it, in the host's byte order.
struct Store(TcpStream);

impl Store {
    const KEY: &[u8] = b"/candle-zero/meeting";
    const GREETING: u32 = 0x3C85_F7CE;
    const VALIDATE: u8 = 0;
    const SET: u8 = 1;
    const GET: u8 = 3;
    const CHECK: u8 = 5;
    const LONGEST_VALUE: u64 = 1024;

    fn open(host: &str, port: u16) -> io::Result<Self> {
        let mut stream = dial(host, port)?;
        stream.write_all(&[&[Self::VALIDATE][..], &Self::GREETING.to_ne_bytes()].concat()).map(|()| Self(stream))
    }

    fn ask(&mut self, query: &[u8], strings: &[&[u8]]) -> io::Result<()> {
        let strings = strings.iter().flat_map(|string| [&(string.len() as u64).to_ne_bytes()[..], string].concat());
        self.0.write_all(&query.iter().copied().chain(strings).collect::<Vec<_>>())
    }

    fn answer<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn has_key(&mut self) -> io::Result<bool> {
        self.ask(&[&[Self::CHECK][..], &1u64.to_ne_bytes()].concat(), &[Self::KEY])?;
        Ok(self.answer()? == [0])
    }

    fn set(mut self, value: &[u8]) -> io::Result<()> {
        self.ask(&[Self::SET], &[Self::KEY, value])?;
        // Setting has no answer, and this one shows that it was understood.
        self.has_key().map(drop)
    }

    /// Empty if the key is not set.
    fn get(mut self) -> io::Result<Vec<u8>> {
        let mut value = Vec::new();
        if self.has_key()? {
            self.ask(&[Self::GET], &[Self::KEY])?;
            let len = u64::from_ne_bytes(self.answer()?);
            self.0.take(len.min(Self::LONGEST_VALUE)).read_to_end(&mut value)?;
        }
        Ok(value)
    }
}

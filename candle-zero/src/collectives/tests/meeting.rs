//! The rendezvous and the watchdog's lines, with threads for processes and a text for NCCL's id.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::{scope, sleep};
use std::time::Duration;

use candle_core::Result;
use tempfile::TempDir;

use crate::collectives::meeting_point::{MeetingPoint, Source, Ticket};
use crate::collectives::monitor::{Lines, Monitor};
use crate::collectives::{Call, rendezvous};
use crate::collectives::{Launcher, Watchdog};

const ID: &[u8] = b"the id\n\0";
const LONG: Duration = Duration::from_secs(120);

fn meet(point: &MeetingPoint, rank: usize, size: usize, timeout: Duration) -> Result<Lines> {
    let answer = |reports: Vec<usize>| Ok(reports.into_iter().map(|report| (report, ID.to_vec())).collect());
    let (answer, lines) = rendezvous::meet(point, (rank, size), &Watchdog::new(timeout), rank, answer)?;
    assert_eq!(answer, (rank, ID.to_vec()));
    Ok(lines)
}

fn in_folder(folder: &TempDir) -> MeetingPoint {
    MeetingPoint { host: None, source: Source::File(folder.path().join("ticket")) }
}

fn until<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let poll = Duration::from_millis(10);
    (0..LONG.div_duration_f64(poll) as usize).find_map(|_| ready().or_else(|| (sleep(poll), None).1)).expect("it hung")
}

#[track_caller]
fn assert_refused(outcome: Result<Lines>, words: &str) {
    let message = outcome.err().expect("it was let in").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn only_the_jobs_own_ranks_are_admitted() {
    let folder = TempDir::new().unwrap();
    let point = &in_folder(&folder);
    scope(|scope| {
        let first = scope.spawn(|| meet(point, 0, 3, LONG));
        let Ticket { port, .. } = until(|| point.ticket().ok());
        let [_silent, mut browser] = [(); 2].map(|()| TcpStream::connect(("127.0.0.1", port)).unwrap());
        browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        let other_job = MeetingPoint { host: None, source: Source::Known(Ticket { port, job: "other".to_owned() }) };
        assert_refused(meet(&other_job, 1, 3, LONG), "another job");
        assert_refused(meet(&other_job, 0, 3, LONG), "Set another MASTER_PORT");
        assert_refused(meet(point, 1, 2, LONG), "3 ranks, not 2");

        let twins = [(); 2].map(|()| scope.spawn(|| meet(point, 1, 3, LONG)));
        let late = until(|| twins.iter().position(|twin| twin.is_finished()));
        meet(point, 2, 3, LONG).unwrap();
        first.join().unwrap().unwrap();
        for (which, outcome) in twins.map(|twin| twin.join().unwrap()).into_iter().enumerate() {
            if which == late { assert_refused(outcome, "has that rank already") } else { drop(outcome.unwrap()) }
        }
    });
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn ranks_meet_again_at_the_same_point() {
    let folder = TempDir::new().unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let known = MeetingPoint { host: None, source: Source::Known(Ticket { port, job: "ours".to_owned() }) };
    for point in &[in_folder(&folder), known] {
        scope(|scope| {
            for rank in [2, 1, 0] {
                scope.spawn(move || (0..3).for_each(|_| drop(meet(point, rank, 3, LONG).unwrap())));
            }
        });
    }
}

#[test]
fn missing_ranks_are_named() {
    let folder = TempDir::new().unwrap();
    let point = &in_folder(&folder);
    assert_refused(meet(point, 2, 4, Duration::from_millis(50)), "rank 0 did not come");
    scope(|scope| {
        let second = scope.spawn(|| meet(point, 2, 4, Duration::from_secs(20)));
        assert_refused(meet(point, 0, 4, Duration::from_secs(4)), "ranks 1, 3 did not come");
        assert_refused(second.join().unwrap(), "ranks 1, 3 did not come");
    });
}

/// The cause that each of three ranks ends with, if `act` is what they do. A rank may drop its monitor.
fn causes(timeout: Duration, act: impl Fn(usize, Monitor) -> Option<Monitor> + Sync) -> Vec<String> {
    let (folder, all_watch) = (TempDir::new().unwrap(), std::sync::Barrier::new(3));
    let run = |rank| {
        let lines = meet(&in_folder(&folder), rank, 3, LONG).unwrap();
        let monitor = Monitor::start(rank, 3, &Watchdog::new(timeout), lines).unwrap();
        all_watch.wait();
        act(rank, monitor).map(|monitor| until(|| monitor.watchdog.cause().map(str::to_owned)))
    };
    scope(|scope| {
        let ranks = [0, 1, 2].map(|rank| scope.spawn(move || run(rank)));
        ranks.into_iter().filter_map(|rank| rank.join().unwrap()).collect()
    })
}

fn waiting_for(label: &str, monitor: Monitor) -> Option<Monitor> {
    let first = Call::default().next("the first".to_owned());
    monitor.begin(first.clone());
    monitor.begin(first.next(label.to_owned()));
    monitor.finish();
    Some(monitor)
}

#[track_caller]
fn assert_all(causes: Vec<String>, words: &[&str]) {
    assert!(causes.iter().all(|cause| words.iter().all(|word| cause.contains(word))), "{causes:?}");
}

#[test]
fn the_first_cause_reaches_ranks_that_are_in_no_collective() {
    let fail =
        |rank, monitor: Monitor| (rank != 2 || (monitor.watchdog.fail("the disk is full"), false).1).then_some(monitor);
    assert_eq!(causes(LONG, fail), ["the disk is full"; 2]);
}

#[test]
fn a_stalled_process_is_named() {
    let stall = |rank, monitor| if rank == 2 { Some(monitor) } else { waiting_for("a gather", monitor) };
    assert_all(causes(Duration::from_secs(6), stall), &["waited 6s", "for a gather: rank 2 did not come"]);
}

#[test]
fn processes_that_part_ways_need_no_timeout() {
    let part = |rank, monitor| waiting_for(if rank == 1 { "a sum" } else { "a gather" }, monitor);
    assert_all(causes(LONG * 2, part), &["rank 1 is at a sum", "is at a gather"]);
}

#[test]
fn a_dead_process_needs_no_timeout() {
    for dead in [0, 1] {
        let die = |rank, monitor| if rank == dead { None } else { waiting_for("a gather", monitor) };
        assert_all(causes(LONG * 2, die), &[&format!("rank {dead} has ended or was killed")]);
    }
}

/// Two torchruns stand for two hosts, and start this test again as their ranks.
#[test]
#[ignore = "needs PyTorch's torchrun"]
fn ranks_meet_while_torchrun_holds_its_port() {
    if let Some(launcher) = Launcher::from_env().unwrap() {
        let point = MeetingPoint::of(&launcher).unwrap();
        assert!(matches!(point.source, Source::Store(..)) && point.host.is_some(), "{point:?}");
        meet(&point, launcher.rank, launcher.size, LONG).unwrap();
        return println!("rank {} has the id", launcher.rank);
    }
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let host = |number| {
        let flags = format!("--nnodes 2 --nproc-per-node 2 --node-rank {number} --master-port {port} --no-python");
        let mut command = Command::new("torchrun");
        command.args(flags.split(' ')).args(["--master-addr", "127.0.0.1"]).arg(std::env::current_exe().unwrap());
        command.args(["--ignored", "--nocapture", "ranks_meet_while_torchrun_holds_its_port"]).output().unwrap()
    };
    for output in scope(|scope| [0, 1].map(|number| scope.spawn(move || host(number))).map(|host| host.join().unwrap()))
    {
        let met = String::from_utf8_lossy(&output.stdout).matches("has the id").count();
        assert!(output.status.success() && met == 2, "{output:?}");
    }
}

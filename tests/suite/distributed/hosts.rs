//! Two hosts made of network namespaces, with nothing between them but one link.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use super::job::{Job, check};
use super::mpi::{ANYWHERE, ENDLESS};
use crate::reference::layout;
use crate::support::*;

/// From the range for documentation, and reachable only inside the namespaces.
const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

#[track_caller]
fn ip(arguments: &str) -> String {
    run(Command::new("ip").args(arguments.split(' '))).success().stdout
}

struct Hosts {
    names: [String; 2],
    folder: TempDir,
}

impl Hosts {
    fn new() -> Self {
        let names = ["a", "b"].map(|host| format!("candle-zero-{}-{host}", std::process::id()));
        let hosts = Self { names, folder: TempDir::new().unwrap() };
        let [first, second] = &hosts.names;
        hosts.names.iter().for_each(|name| _ = ip(&format!("netns add {name}")));
        ip(&format!("-n {first} link add name wire type veth peer name wire netns {second}"));
        for (name, address) in hosts.names.iter().zip(ADDRESSES) {
            ip(&format!("-n {name} address add {address}/24 dev wire"));
            ip(&format!("-n {name} link set dev wire up"));
            ip(&format!("-n {name} link set dev lo up"));
        }
        // In place of ssh. With a name of its own, MPI takes the second namespace for another host.
        let shell = hosts.folder.path().join("remote-shell");
        let script =
            format!("#!/bin/sh\nshift\nexec ip netns exec {second} unshare --uts sh -c \"hostname {second}; $*\"\n");
        fs::write(&shell, script).unwrap();
        fs::set_permissions(&shell, fs::Permissions::from_mode(0o755)).unwrap();
        hosts
    }

    fn mpirun(&self, ranks_each: usize) -> Command {
        let hosts = ADDRESSES.map(|address| format!("{address}:{ranks_each}")).join(",");
        let flags = format!("{ANYWHERE} --mca btl self,tcp --host {hosts} -n {} --mca plm_rsh_agent", 2 * ranks_each);
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.names[0], "mpirun"]).args(flags.split(' '));
        command.arg(self.folder.path().join("remote-shell"));
        command
    }
}

impl Drop for Hosts {
    /// MPI's daemon on the second host may not have noticed the cut.
    fn drop(&mut self) {
        for name in &self.names {
            run(Command::new("sh").args(["-c", &format!("kill -KILL $(ip netns pids {name}); ip netns delete {name}")]));
        }
    }
}

#[test]
#[ignore = "needs root, to make network namespaces"]
fn two_hosts_follow_the_reference_and_end_when_their_link_is_cut() {
    let hosts = Hosts::new();
    check(hosts.mpirun(1), "llama", &layout(3, 2, true, false));
    check(hosts.mpirun(2), "t5", &format!("{} --shard-group-size 2", layout(3, 4, true, false)));

    let job = Job::start(hosts.mpirun(1), 2, &format!("{ENDLESS} --ddp-timeout 8")).after("metrics.jsonl");
    ip(&format!("-n {} link set dev wire down", hosts.names[1]));
    // `mpirun` itself goes on waiting for its daemon on the other host.
    job.assert_ranks_end();
    job.assert_says(0, &["waited 8s", "rank 1 did not come"]);
    job.assert_says(1, &["waited 8s", "rank 0 does not answer"]);
}

use crate::collectives::topology::{Assignment, Gpu, Report, assign, this_host};

const GPU_BYTES: u64 = 80 << 30;

/// A rank on `host` that sees these of its GPUs, of which the first four are on one NUMA node.
fn report(host: &str, gpus: impl IntoIterator<Item = usize>) -> Report {
    let gpu = |number| Gpu {
        uuid: format!("{host}{number}"),
        bytes: GPU_BYTES,
        near_cores: (if number < 4 { "0-31" } else { "32-63" }).to_owned(),
    };
    Report { host: host.to_owned(), local_rank: None, gpus: gpus.into_iter().map(gpu).collect(), can_share: false }
}

fn each<T>(reports: &[Report], field: impl Fn(&Assignment) -> T) -> Vec<T> {
    assign(reports).unwrap().iter().map(field).collect()
}

#[test]
fn a_hosts_ranks_are_counted_without_local_variables() {
    let reports = ["a", "b", "a", "b", "a"].map(|host| report(host, 0..3));
    let places = each(&reports, |own| (own.local_rank, own.local_size, own.ordinal));
    assert_eq!(places, [(0, 3, 0), (0, 2, 0), (1, 3, 1), (1, 2, 1), (2, 3, 2)]);
    assert_eq!(each(&reports, |own| (own.sharers, own.idle_gpus)), [(1, 1); 5]);
    assert_eq!(each(&[report(&this_host(), [0]), report(&this_host(), [1])], |own| own.local_size), [2, 2]);
}

#[test]
fn one_rank_for_each_host_leaves_gpus_idle() {
    assert_eq!(each(&[report("a", 0..8), report("b", 0..8)], |own| own.idle_gpus), [14, 14]);
}

#[test]
fn the_launchers_local_rank_picks_the_gpu_unless_it_is_taken() {
    let numbered = |ranks: [usize; 3]| ranks.map(|rank| Report { local_rank: Some(rank), ..report("a", 0..4) });
    assert_eq!(each(&numbered([3, 0, 2]), |own| own.ordinal), [3, 0, 2]);
    assert_eq!(each(&numbered([0, 0, 0]), |own| own.ordinal), [0, 1, 2]);
    assert_eq!(each(&[report("a", 0..2), report("a", [0])], |own| (own.ordinal, own.sharers)), [(1, 1), (0, 1)]);
}

#[test]
fn ranks_that_each_see_only_their_own_gpu_do_not_share() {
    let reports: Vec<_> = (0..6).map(|rank| Report { local_rank: Some(rank), ..report("a", [rank]) }).collect();
    let found = each(&reports, |own| (own.ordinal, own.sharers, own.gpu_bytes, own.lacks_environment, own.idle_gpus));
    assert_eq!(found, [(0, 1, GPU_BYTES, false, 0); 6]);
    assert_eq!(each(&reports, |own| own.near_ranks), [4, 4, 4, 4, 2, 2]);
}

#[test]
fn all_ranks_plan_for_the_most_shared_gpu() {
    let mut reports = [(); 3].map(|()| Report { can_share: true, ..report("a", 0..2) });
    assert_eq!(each(&reports, |own| own.ordinal), [0, 1, 0]);
    assert_eq!(
        each(&reports, |own| (own.sharers, own.gpu_bytes, own.lacks_environment)),
        [(2, GPU_BYTES / 2, false); 3]
    );
    reports[1].can_share = false;
    assert_eq!(each(&reports, |own| own.lacks_environment), [true; 3]);
}

#[test]
fn ranks_that_can_have_no_gpu_are_named() {
    let refusal = |reports: &[Report]| assign(reports).unwrap_err().to_string();
    assert!(refusal(&[report("a", [0]), report("b", [0]), report("b", [0])]).contains("ranks 1 and 2 would share"));
    assert!(refusal(&[report("a", [0]), report("a", [])]).contains("rank 1 sees no GPU"));
}

mod launchers;
mod meeting;
mod topology;

use std::time::Duration;

use super::*;

/// Rank `from` sends `(from + 2 * to) % 3` elements to rank `to`, each of which names both.
fn exchange_ragged_parts(group: &Group) -> Result<()> {
    let part = |from: usize, to: usize| vec![(10 * from + to) as f32; (from + 2 * to) % 3];
    let sent: Vec<_> = (0..group.size()).map(|to| part(group.rank(), to)).collect();
    let expected: Vec<_> = (0..group.size()).map(|from| part(from, group.rank())).collect();
    let counts = |parts: &[Vec<f32>]| parts.iter().map(Vec::len).collect::<Vec<_>>();
    let send = Tensor::new(sent.concat(), group.device())?;
    let received = group.all_to_all("parts", &send, &counts(&sent), &counts(&expected))?;
    assert_eq!(received.to_vec1::<f32>()?, expected.concat());
    Ok(())
}

#[test]
fn sub_groups_exchange_what_they_like() {
    let bytes = Group::threads(5, |group| {
        let half = group.split(|rank| rank % 2)?;
        assert_eq!((half.rank(), half.size()), (group.rank() / 2, 3 - group.rank() % 2));
        assert_eq!(half.sum(&[group.rank() as f64])?, [[6.0], [4.0]][group.rank() % 2]);
        let before = group.bytes_sent();
        (0..half.size()).try_for_each(|_| exchange_ragged_parts(&half))?;
        let bytes = group.bytes_sent() - before;
        exchange_ragged_parts(&group)?;
        exchange_ragged_parts(&half.split(|rank| rank)?)?;
        group.sum(&[]).map(|_| bytes)
    });
    assert_eq!(bytes.unwrap(), [36, 16, 36, 8, 36]);
}

#[test]
fn ranks_that_wait_for_each_other_in_different_groups_fail() {
    let outcome = Group::threads(3, |group| {
        let pair = group.split(|rank| rank / 2)?;
        if group.rank() == 0 { pair.sum(&[]) } else { group.sum(&[]) }
    });
    assert!(outcome.unwrap_err().to_string().contains(SAME_ORDER));
}

#[test]
fn a_stalled_thread_is_named() {
    let watchdog = Watchdog::new(Duration::from_millis(200));
    let outcome = Group::watched_threads(2, &watchdog, |group| {
        while group.rank() == 1 && watchdog.cause().is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
        group.sum(&[])
    });
    let message = outcome.unwrap_err().to_string();
    assert!(message.starts_with("rank 0 waited 200ms") && message.ends_with("rank 1 did not come"), "{message}");
}

/// NCCL matches any two collectives, and leaves this to the sum of the balances.
#[test]
fn balances_cancel_only_if_ranks_agree() {
    let total = |calls: [(&str, Operation); 2]| {
        let balances = calls.iter().enumerate().map(|(rank, (label, operation))| {
            let mut traffic = Traffic::default();
            traffic.add(&Call::default().next(label.to_string()), operation, (2, 4), (rank, 2));
            traffic.balance
        });
        balances.fold(0, u32::wrapping_add)
    };
    let parts = |end| Operation::AllToAll { send: vec![0..1, 1..2], receive: vec![0..1, 1..end] };
    assert_eq!(total([("a", parts(2)), ("a", parts(2))]), 0);
    assert_ne!(total([("a", parts(3)), ("a", parts(2))]), 0);
    assert_ne!(total([("a", Operation::AllGather), ("b", Operation::AllGather)]), 0);
}

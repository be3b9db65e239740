use candle_core::{DType, Result};
use candle_zero_kernels::cuda::{self, PoolHold};
use candle_zero_kernels::empty;

const MIB: u64 = 1 << 20;
const ALONE: &str = "CANDLE_ZERO_TEST_ALONE";

/// A limit is the whole process's, so the test starts itself in a process of its own.
#[test]
fn later_users_of_a_gpu_keep_its_pool_limit_and_peak() -> Result<()> {
    if std::env::var_os(ALONE).is_none() {
        let mut again = std::process::Command::new(std::env::current_exe()?);
        let output = again.arg("later_users_of_a_gpu").env(ALONE, "1").output()?;
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
        return Ok(());
    }
    let device = cuda::open(0)?;
    let take = |mebibytes: u64| empty((mebibytes * MIB) as usize, DType::U8, &device);
    let is_refused = |mebibytes| take(mebibytes).is_err_and(|error| cuda::is_out_of_memory(&error.context("taking")));
    let engine = |limit: Option<u64>| {
        limit.map_or(Ok(()), |mebibytes| cuda::limit_memory(&device, mebibytes * MIB)).map(|()| PoolHold::of(&device))
    };

    let first = engine(Some(1024))?;
    take(512)?;
    for limit in [None, Some(128), Some(1024), Some(4096)] {
        drop(engine(limit)?);
        assert!(cuda::peak_bytes(&device)? >= 512 * MIB && !is_refused(512) && is_refused(2048), "{limit:?}");
    }
    let outliving = take(1)?;
    drop(first);
    assert_eq!(outliving.to_vec1::<u8>()?.len() as u64, MIB);

    let unlimited = [engine(None)?, engine(Some(128))?];
    take(2048)?;
    drop(unlimited);
    let _limited = engine(Some(128))?;
    assert!(is_refused(512));
    Ok(())
}

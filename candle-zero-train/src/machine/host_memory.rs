//! The memory that this process may take on Linux: the host's, within the limits of its control group and of all groups
//! above it, in either version of cgroups. It is not what is free now, since all ranks must come to the same figure.

use std::fs;
use std::path::{Component, Path, PathBuf};

use crate::memory::kibibyte_field;

/// For a sandbox that does not list its mounts.
const USUAL_MOUNTS: &str = "0 0 0:0 / /sys/fs/cgroup - cgroup2\n0 0 0:0 / /sys/fs/cgroup/memory - cgroup cgroup memory";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct HostMemory {
    /// Without swap.
    pub resident: u64,
    pub with_swap: u64,
}

impl HostMemory {
    pub fn of_this_process() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    /// With `root` in place of `/`.
    fn under(root: &Path) -> Option<Self> {
        let field = |name| kibibyte_field(root.join("proc/meminfo"), name);
        let groups = memory_groups(root);
        // A group without a limit has no such file, or `max` in it, or a number beyond any memory.
        let least = |file: &str, key: &str| {
            let limit = |group: &PathBuf| {
                let text = fs::read_to_string(group.join(file)).ok()?;
                text.lines().find_map(|line| line.strip_prefix(key))?.trim().parse::<u64>().ok()
            };
            groups.iter().filter_map(limit).min().unwrap_or(u64::MAX)
        };
        // Version 1 also tells the limits of the groups that a container cannot see.
        let limit = least("memory.max", "")
            .min(least("memory.limit_in_bytes", ""))
            .min(least("memory.stat", "hierarchical_memory_limit "));
        let (memory, swap) = (field("MemTotal:")?, field("SwapTotal:")?.min(least("memory.swap.max", "")));
        Some(Self { resident: memory.min(limit), with_swap: (memory + swap).min(limit) })
    }
}

/// The folders of this process's groups, and of those above them as far as they are mounted.
fn memory_groups(root: &Path) -> Vec<PathBuf> {
    let read = |file| fs::read(root.join("proc/self").join(file)).unwrap_or_default();
    let (memberships, mounts) = (read("cgroup"), read("mountinfo"));
    let (memberships, mounts) = (String::from_utf8_lossy(&memberships), String::from_utf8_lossy(&mounts));
    let mounts = if mounts.contains(" - cgroup") { &mounts } else { USUAL_MOUNTS };
    let has_memory = |list: &str| list.split(',').any(|item| item == "memory");
    let folders = |mount: &str| {
        // `36 27 0:32 /shown/group /mount/point options... - type source controllers`
        let (place, kind) = mount.split_once(" - ")?;
        let mut place = place.split(' ').skip(3).map(unescaped);
        let (shown, point) = (place.next()?, place.next()?);
        let is_version_2 = match kind.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => true,
            ["cgroup", _, controllers] if has_memory(controllers) => false,
            _ => return None,
        };
        // `4:memory:/group`, or in version 2 `0::/group`
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            (if is_version_2 { controllers.is_empty() } else { has_memory(controllers) }).then_some(group)
        })?;
        // A mount may show a part of the tree that this process is not in.
        let below = Path::new(group).strip_prefix(shown).ok();
        let below = below.filter(|path| !path.components().any(|part| part == Component::ParentDir))?;
        let point = root.join(point.trim_start_matches('/'));
        Some(below.ancestors().map(|group| point.join(group)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(folders).flatten().collect()
}

/// The kernel writes these characters of a mount's paths in octal.
fn unescaped(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const MEMORY: u64 = 64 << 10;
    const SWAP: u64 = 8 << 10;
    const VERSION_2: &str = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate";
    const VERSION_1: &str = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                             40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                             46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";

    /// The resident memory and that with swap, on a host with these files below `/sys/fs/cgroup`.
    fn memory(mounts: &str, memberships: &str, files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::TempDir::new().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        let totals = "MemTotal:   64 kB\nMemFree:  1 kB\nSwapTotal:   8 kB";
        for (file, text) in [("meminfo", totals), ("self/mountinfo", mounts), ("self/cgroup", memberships)] {
            write(format!("proc/{file}"), text);
        }
        files.iter().for_each(|(file, text)| write(format!("sys/fs/cgroup/{file}"), text));
        HostMemory::under(root.path()).map(|memory| (memory.resident, memory.with_swap)).unwrap()
    }

    #[test]
    fn swap_is_not_resident() {
        assert_eq!(memory("", "", &[]), (MEMORY, MEMORY + SWAP));
        assert_eq!(memory(VERSION_2, "0::/a", &[("a/memory.max", "max")]), (MEMORY, MEMORY + SWAP));
        assert_eq!(memory(VERSION_2, "0::/a/b", &[("a/memory.swap.max", "0")]), (MEMORY, MEMORY));
    }

    #[test]
    fn the_least_limit_from_the_own_group_upwards_counts() {
        let files = [
            ("job/step/task/memory.max", "max"),
            ("job/step/memory.max", "9000"),
            ("job/memory.max", "5000"),
            ("other/memory.max", "1"),
        ];
        assert_eq!(memory(VERSION_2, "0::/job/step/task", &files), (5000, 5000));
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/job:7/memory.limit_in_bytes", "4000"),
            ("memory/job:7/step/memory.limit_in_bytes", "6000"),
            ("memory/other/memory.limit_in_bytes", "1"),
        ];
        assert_eq!(memory(VERSION_1, "5:cpu:/other\n4:memory:/job:7/step\n0::/", &files), (4000, 4000));
    }

    #[test]
    fn a_container_sees_its_group_at_the_mount() {
        assert_eq!(memory(VERSION_2, "0::/", &[("memory.max", "3000")]), (3000, 3000));
        assert_eq!(memory("", "0::/", &[("memory.max", "3000")]), (3000, 3000));
        let mount = r"40 36 0:36 /pods/my\040pod /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        let files =
            [("memory/memory.limit_in_bytes", "7000"), ("memory/memory.stat", "rss 1\nhierarchical_memory_limit 2000")];
        assert_eq!(memory(mount, "4:memory:/pods/my pod", &files[..1]), (7000, 7000));
        assert_eq!(memory(mount, "4:memory:/pods/my pod", &files), (2000, 2000));
        assert_eq!(memory(mount, "4:memory:/pods/another", &files).0, MEMORY);
        assert_eq!(memory(VERSION_2, "0::/../another", &[("memory.max", "3000")]).0, MEMORY);
    }
}

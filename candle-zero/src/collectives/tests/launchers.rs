use candle_core::Result;

use crate::collectives::Launcher;
use crate::collectives::meeting_point::{MeetingPoint, Source, Ticket};

fn launcher(variables: &str) -> Result<Option<Launcher>> {
    let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    Launcher::from_variables(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

fn point(variables: &str) -> Result<MeetingPoint> {
    MeetingPoint::of(&launcher(variables)?.unwrap())
}

const BATCH_SCRIPT: &str = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=11 SLURM_LOCALID=0";
const STEP: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 \
                    SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=n[01-02,7]";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500";
const OPEN_MPI: &str =
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1";

#[test]
fn the_innermost_launcher_counts() {
    for (variables, expected) in [
        (String::new(), None),
        (BATCH_SCRIPT.to_owned(), None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1".to_owned(), None),
        ("RANK=3".to_owned(), None),
        (STEP.to_owned(), Some(("srun", [9, 11, 1, 3]))),
        (format!("{STEP} SLURM_NODEID=1 WORLD_SIZE=11 PMI_RANK=9 PMI_SIZE=11"), Some(("srun", [9, 11, 1, 4]))),
        (format!("{STEP} {TORCHRUN}"), Some(("torchrun", [5, 8, 1, 4]))),
        (format!("{STEP} {OPEN_MPI}"), Some(("mpirun", [2, 3, 0, 1]))),
        (format!("{STEP} PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"), Some(("mpirun", [3, 4, 1, 2]))),
        ("RANK=1 WORLD_SIZE=2".to_owned(), Some(("torchrun", [1, 2, 0, 1]))),
        ("RANK=3 WORLD_SIZE=8 LOCAL_RANK=3".to_owned(), Some(("torchrun", [3, 8, 3, 1]))),
        (format!("{STEP} RANK=9 WORLD_SIZE=11"), Some(("torchrun", [9, 11, 1, 3]))),
        (format!("{STEP} RANK=1 WORLD_SIZE=2"), Some(("torchrun", [1, 2, 0, 1]))),
    ] {
        let found = launcher(&variables).unwrap().map(|l| (l.name, [l.rank, l.size, l.local_rank, l.local_size]));
        assert_eq!(found, expected, "{variables}");
    }
}

#[test]
fn local_variables_that_are_not_set_are_left_to_the_meeting() {
    for (variables, given) in [("", (None, None)), ("LOCAL_RANK=3", (Some(3), None)), (TORCHRUN, (Some(1), Some(4)))] {
        assert_eq!(launcher(&format!("RANK=3 WORLD_SIZE=8 {variables}")).unwrap().unwrap().given, given);
    }
}

#[test]
fn variables_that_make_no_sense_are_named() {
    for (change, named) in [
        ("RANK=8", "RANK"),
        ("RANK=", "RANK"),
        ("WORLD_SIZE=-1", "WORLD_SIZE=-1"),
        ("LOCAL_RANK=4", "LOCAL_RANK=4"),
        ("MASTER_PORT=70000", "MASTER_PORT=70000"),
        ("MASTER_ADDR=", "set MASTER_ADDR"),
    ] {
        let message = point(&format!("{TORCHRUN} {change}")).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
    assert!(point(&format!("{STEP} SLURM_NODEID=3")).unwrap_err().to_string().contains("TASKS_PER_NODE=4(x2),3"));
}

#[test]
fn ranks_meet_at_the_first_host() {
    for (list, first) in
        [("n[01-02,7]", "n01"), ("a,b[1-2]", "a"), ("r[2-3]n[07,09]-ib,x", "r2n07-ib"), ("solo", "solo")]
    {
        assert_eq!(point(&format!("{STEP} SLURM_STEP_NODELIST={list}")).unwrap().host.unwrap(), first);
    }
    assert_eq!(point(&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=3")).unwrap().host, None);
    let last_of_its_host = point("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=head").unwrap();
    assert_eq!(last_of_its_host.host.unwrap(), "head");
    let source = |variables: String| point(&variables).unwrap().source;
    assert_eq!(source(format!("{STEP} SLURM_PROCID=8 SLURM_LOCALID=0")), source(STEP.to_owned()));
    assert_ne!(source(format!("{STEP} SLURM_STEP_ID=1")), source(STEP.to_owned()));
    assert_eq!(source(format!("{STEP} {TORCHRUN}")), Source::Known(Ticket { port: 29500, job: "77".to_owned() }));
    assert_eq!(
        source(format!("{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=True")),
        Source::Store("head".to_owned(), 29500)
    );
}

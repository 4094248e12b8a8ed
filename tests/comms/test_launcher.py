import pytest

from fusefleet.comms.launcher import LaunchError, choose_abi, recognise

HYDRA = {"MPI_LOCALNRANKS": "2", "PMI_SIZE": "6"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "6"}


@pytest.mark.parametrize(("environ", "abi"), [(HYDRA, None), (OPEN_MPI, "openmpi")])
def test_an_mpiexec_inside_a_slurm_step_is_the_launcher(environ, abi):
    launcher = recognise(environ | {"SLURM_STEP_NUM_TASKS": "3"})
    assert (launcher.size, choose_abi(launcher, None)) == (6, abi)


def test_an_allocation_is_no_launcher():
    assert recognise({"SLURM_NTASKS": "8"}) is None


def test_the_users_choice_stands_unless_it_contradicts_the_launcher():
    assert choose_abi(recognise(HYDRA), "impi") == "impi"
    assert choose_abi(recognise({"SLURM_STEP_NUM_TASKS": "3"}), "openmpi") == "openmpi"
    with pytest.raises(LaunchError, match="MPICH's mpiexec"):
        choose_abi(recognise(HYDRA), "openmpi")

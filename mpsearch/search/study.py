"""The Optuna study, in study.db or on a shared PostgreSQL server, with what its trials were measured under."""

import json
import sqlite3
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy as sql
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.trial import FrozenTrial, TrialState

from mpsearch.config.plan import Plan
from mpsearch.errors import InputError, MpsearchError
from mpsearch.evaluate.budget import Budget
from mpsearch.files import FORMAT_VERSION, check_format
from mpsearch.search.trial import Trial, excess, plan_of

LOCAL_NAME = "mpsearch"
CONSTRAINT = "budget"
HEARTBEAT_SECONDS, GRACE_SECONDS = 2, 20
MAX_RETRIES = 3
# What workers share beside trials: the split, the calibration table and the measurements made before the search.
SHARED = sql.Table(
    "mpsearch_shared",
    sql.MetaData(),
    sql.Column("study", sql.String(512), primary_key=True),
    sql.Column("name", sql.String(64), primary_key=True),
    sql.Column("content", sql.LargeBinary, nullable=False),
)


class DamagedStudyError(InputError):
    pass


def _check_file(path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as database:
            whole = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.OperationalError as error:  # a full disk or a lock, and no fault of the file
        raise MpsearchError(f"{path} cannot be opened: {error}. Fix that, and run again to resume.") from None
    except sqlite3.DatabaseError:
        whole = False
    if not whole:
        raise DamagedStudyError(f"{path} is damaged. Run the experiment again, which searches anew.")


def server_url(text: str) -> sql.URL:
    """Errors here never quote the URL, since it may hold a password."""
    if text.count("@") > 1:
        raise InputError("storage has more than one @. Write an @ in the password as %40, or set PGPASSWORD instead.")
    try:
        url = sql.make_url(text)
    except (sql.exc.ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
        raise InputError("storage must look like postgresql://USER@HOST:PORT/DATABASE. Leave it out to use study.db.")
    return url.set(drivername="postgresql+psycopg")


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna announces every study and trial. The caller's own settings come back afterwards."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(before)


@contextmanager
def storage_errors() -> Iterator[None]:
    """One message for a full disk or a lost server. Optuna raises errors of its own while it handles the first."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, sql.exc.DBAPIError):
            cause = cause.__context__
        if not isinstance(cause, sql.exc.DBAPIError) or isinstance(error, MpsearchError):
            raise
        said = " ".join(str(cause.orig).split())[:300]
        raise MpsearchError(
            f"The study's database failed: {said}. Is the disk full, or the server down? "
            "Finished trials are kept; run again to resume."
        ) from None


def _retry(study: optuna.Study, trial: FrozenTrial) -> None:
    """A trial has a purpose once its whole plan is stored. Before that, there is nothing to try again."""
    if "purpose" in trial.user_attrs:
        RetryHeartbeatStaleTrialCallback(max_retry=MAX_RETRIES)(study, trial)


def limits(budget: Budget) -> list[float | None]:
    return [budget.loss, budget.class_loss, *filter(None, [budget.latency_ms])]


def _restated(trial: FrozenTrial, budget: Budget) -> FrozenTrial:
    if (found := Trial.parse(trial).measurement) is None:
        return trial
    kept = {key: getattr(trial, key) for key in ("values", "params", "distributions", "user_attrs")}
    kept["system_attrs"] = {key: value for key, value in trial.system_attrs.items() if CONSTRAINT not in key}
    restated = optuna.trial.create_trial(**kept, constraints={CONSTRAINT: excess(found, budget)})
    restated.datetime_start, restated.datetime_complete = trial.datetime_start, trial.datetime_complete
    return restated


class Study:
    def __init__(self, place: Path | sql.URL, name: str = LOCAL_NAME) -> None:
        self.name, self.shared = name, not isinstance(place, Path)
        self._threads, self._watched = threading.RLock(), set[int]()
        options: dict[str, Any] = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 10}}
        if isinstance(place, Path):  # a path in a URL would be read for its ? and its braces
            _check_file(place)
            url = sql.make_url("sqlite:///study")
            options = {"creator": partial(sqlite3.connect, place.absolute(), check_same_thread=False)}
        else:
            url = place
        try:
            self._engine = sql.create_engine(url, hide_parameters=True, **options)
            self._engine.connect().close()
        except ImportError:
            raise InputError("storage needs a PostgreSQL driver. Install mpsearch with its postgresql extra.") from None
        except sql.exc.DBAPIError as error:
            said = " ".join(str(error.orig).split())
            for secret in filter(None, (url.password, url.query.get("password"))):
                said = said.replace(str(secret), "***")
            raise InputError(f"The study's database cannot be reached: {said[:300]}") from None
        beats: dict[str, Any] = {
            "heartbeat_interval": HEARTBEAT_SECONDS,
            "grace_period": GRACE_SECONDS,
            "heartbeat_stale_trial_callback": _retry,
        }
        with self.exclusive("tables"):
            template = url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
            self.storage = RDBStorage(template, options, **(beats if self.shared else {}))
            SHARED.create(self._engine, checkfirst=True)
            self.optuna = optuna.create_study(
                storage=self.storage, study_name=name, directions=["minimize"] * 2, load_if_exists=True
            )
        check_format(self.optuna.user_attrs.get("format_version"), f"The study '{name}'" if self.shared else place)
        if not self.shared:  # Optuna commits once for each layer of each trial, and the default flushes thrice for each
            sql.event.listen(
                self.storage.engine, "checkout", lambda link, *_: link.execute("PRAGMA synchronous=NORMAL")
            )

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()
        self._engine.dispose()

    @contextmanager
    def exclusive(self, scope: str | None = None) -> Iterator[None]:
        """One worker at a time. The server drops the lock of a worker that dies."""
        with self._threads, self._engine.begin() as connection:
            if self.shared:
                connection.execute(
                    sql.select(sql.func.pg_advisory_xact_lock(zlib.crc32((scope or self.name).encode())))
                )
            yield

    @property
    def identity(self) -> dict[str, str] | None:
        return self.optuna.user_attrs.get("identity")

    @property
    def identity_of_copy(self) -> dict[str, str]:
        """A folder's copy of a shared study is a record, and not one to resume."""
        return {"seed": "0"} | (self.identity or {}) | {"copy of": self.name}

    def copy_to(self, path: Path, budget: Budget) -> None:
        """With each trial's constraint restated for this budget, which Optuna cannot do to a finished trial. A shared
        study's trials are copied so that a run's folder is whole without the server."""
        with closing(Study(path)) as copy:
            copy.optuna.set_metric_names(self.optuna.metric_names or ["loss", "latency (ms)"])
            notes = self.optuna.user_attrs | {"budget": limits(budget)}
            for key, value in (notes | {"identity": self.identity_of_copy} if self.shared else notes).items():
                copy.optuna.set_user_attr(key, value)
            copy.optuna.add_trials(_restated(trial, budget) for trial in self.optuna.trials)
            with self._engine.connect() as source, copy._engine.begin() as target:
                for row in () if self.shared else source.execute(SHARED.select()).mappings():
                    target.execute(SHARED.insert().values(row))

    def adopt(self, identity: Mapping[str, str], loss_name: str, budget: Budget) -> None:
        """Stamps a new study with what it measures, and refuses to join one that measures something else."""
        with self.exclusive():
            if self.identity is None and not self.optuna.trials:
                self.optuna.set_metric_names([loss_name, "latency (ms)"])
                self.optuna.set_user_attr("format_version", FORMAT_VERSION)
                self.optuna.set_user_attr("identity", dict(identity))
                self.optuna.set_user_attr("budget", limits(budget))
        theirs = {"seed": identity["seed"]} | (self.identity or {})  # version 0.1 did not store it
        if differing := [key for key in identity if theirs.get(key) != identity[key]]:
            detail = f" It has {theirs.get('runtime')}, and this is {identity['runtime']}."
            raise InputError(
                f"The study '{self.name}' was measured with other {' and '.join(differing)}, "
                f"so this run cannot join it.{detail if 'runtime' in differing else ''} Match them, or name a new "
                "study with `study:`."
            )

    def once(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The first worker to ask makes it, and all others, and later runs, get the same."""
        with self.exclusive():
            with self._engine.connect() as connection:
                content = connection.scalar(sql.select(SHARED.c.content).filter_by(study=self.name, name=name))
            if content is None:
                content = make()
                with self._engine.begin() as connection:
                    connection.execute(SHARED.insert().values(study=self.name, name=name, content=content))
        return bytes(content)

    def once_json(self, name: str, make: Callable[[], Any]) -> Any:
        return json.loads(self.once(name, lambda: json.dumps(make()).encode()))

    def handle(self, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
        """An Optuna study for one worker, which has a sampler of its own."""
        return optuna.load_study(study_name=self.name, storage=self.storage, sampler=sampler)

    def trials(self, handle: optuna.Study | None = None) -> list[Trial]:
        """Those with an outcome. One that was cut off has none, and does not count."""
        stored = (handle or self.optuna).get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL))
        return [trial for trial in map(Trial.parse, stored) if trial.measurement or trial.error]

    def pending(self, handle: optuna.Study, state: TrialState) -> list[Plan]:
        return [plan_of(trial) for trial in handle.get_trials(deepcopy=False, states=(state,))]

    def wait(self, handle: optuna.Study) -> None:
        time.sleep(0.3)
        optuna.storages.fail_stale_trials(handle)
        # A trial whose worker died before its first heartbeat would never go stale, so each is given one.
        for trial in handle.get_trials(deepcopy=False, states=(TrialState.RUNNING,)) if self.shared else ():
            if trial.number not in self._watched:
                self._watched.add(trial.number)
                study_id = self.storage.get_study_id_from_name(self.name)
                self.storage.record_heartbeat(
                    self.storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
                )

"""Makes MLflow's accounts match the Secrets: an administrator, and an ordinary user for the pipeline's steps."""

import os
import sys

from mlflow.exceptions import MlflowException
from mlflow.server.auth.config import read_auth_config
from mlflow.server.auth.sqlalchemy_store import SqlAlchemyStore

config = read_auth_config()
steps_user = os.environ["MLFLOW_TRACKING_USERNAME"]
if steps_user == config.admin_username:
    sys.exit(f"MLFLOW_TRACKING_USERNAME is {steps_user}, the administrator's name. Give the steps another.")

store = SqlAlchemyStore()
store.init_db(config.database_uri)
for name, key in ((config.admin_username, "MLFLOW_AUTH_ADMIN_PASSWORD"), (steps_user, "MLFLOW_TRACKING_PASSWORD")):
    write = store.update_user if store.has_user(name) else store.create_user
    try:
        write(name, password=os.environ[key], is_admin=name == config.admin_username)
    except MlflowException as error:
        sys.exit(f"MLflow refuses the account {name}, whose password is the Secret's {key}: {error.message}")
